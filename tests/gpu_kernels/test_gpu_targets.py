import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def compile_for(capability, *kinds):
    """The words that it prints."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu_kernels.compile_for", str(capability), *kinds],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize("capability", [80, 120])  # the oldest, and the newest consumer cards
def test_kernels_compile_and_fit_in_99_kb_of_shared_memory(capability):
    assert {"_matmul", "_attend", "_dispatch", "_collect", "staged"} <= compile_for(capability)


def test_on_hopper_decoded_weights_do_not_pass_through_shared_memory():
    printed = compile_for(90, "Q4_K", "Q5_0")
    assert "_matmul" in printed
    assert "staged" not in printed
