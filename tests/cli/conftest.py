import pytest

from hybrid_moe.cli import main


@pytest.fixture
def run(capsys, caplog):
    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        log = err + caplog.text
        caplog.clear()
        return code, out, log

    return run
