import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 120])  # the oldest, and the newest consumer cards
def test_kernels_compile_and_fit_in_99_kb_of_shared_memory(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu_kernels.compile_for", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"_matmul", "_attend", "_dispatch", "_collect"} <= set(done.stdout.split())
