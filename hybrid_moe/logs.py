"""Shows start-up lines and warnings on stderr, unless the application has set up logging itself."""

import logging
import sys


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(
                f"{'warning: ' * (record.levelno >= logging.WARNING)}{record.getMessage()}", file=sys.stderr, flush=True
            )


def show_logs() -> None:
    for logger in map(logging.getLogger, ("hybrid_moe", "cpu_kernels")):
        if not logger.handlers:
            logger.addHandler(_Stderr())
            logger.setLevel(logger.level or logging.INFO)
