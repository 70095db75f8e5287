"""The thread that runs the model. It sleeps while there is no request."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from hybrid_moe.engine.scheduler import Request
from hybrid_moe.engine.session import Session
from hybrid_moe.errors import HybridMoeError, one_line

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, session: Session, on_failure: Callable[[str], object]) -> None:
        self._session, self._on_failure, self._inbox = session, on_failure, queue.SimpleQueue[Request | None]()
        self.submit = self._inbox.put
        self._thread = threading.Thread(target=self._run, name="hybrid-moe-engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            with self._session.turn() as scheduler:
                while True:
                    with contextlib.suppress(queue.Empty):
                        while request := self._inbox.get(block=not scheduler.busy):
                            scheduler.waiting.append(request)
                        return
                    scheduler.step()
        except Exception as error:
            message = f"The model has stopped: {one_line(error)}. Restart the server."
            log.error("%s", message, exc_info=not isinstance(error, HybridMoeError))
            self._on_failure(message)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
