"""Code for CPUs other than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cpu_kernels.isa import ISAS, why_unsupported

ROOT = Path(__file__).parents[2]
HASWELL = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+cx16,+popcnt,+64bit"
COMPILE = """
import sys
from cpu_kernels import dot
from cpu_kernels.gemm import kernels
from cpu_kernels.isa import ISAS
from cpu_kernels.layout import Format
isa = ISAS[sys.argv[1]]
assert kernels.build("row_scaled", Format("int4", zeros=True), isa).gemm.address
if isa.tiles:
    assert kernels.build("bfloat16", Format("fp8"), isa).gemm.address
    assert kernels.build("span_scaled", Format("int8"), isa).gemm.address
    assert kernels.build("channel_scaled", Format("int8"), isa).gemm.address
else:
    assert dot.microkernels(Format("fp4", 16, "e4m3"), isa)[1].address
    assert dot.microkernels(Format("bfloat16"), isa)[1].address
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.skipif(bool(why_unsupported(ISAS["avx2"])), reason="this CPU lacks AVX2")
def test_avx2_kernels_pass_when_compiled_for_haswell():
    """On an AVX-512 host, LLVM would otherwise use the wider instructions anyway."""
    files = [f"tests/cpu_kernels/test_{name}.py" for name in ("matmuls", "attention", "rows")]
    chosen = "(avx2 and (128 or bfloat16 or mxfp4)) or float64_alone"
    assert " passed" in python(
        "-m", "pytest", "-q", *files, "-k", chosen, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=HASWELL
    )


@pytest.mark.skipif(bool(why_unsupported(ISAS["avx2"])), reason="needs an x86 host")
@pytest.mark.parametrize(
    ("name", "cpu"), [("amx", "sapphirerapids"), ("avx512_bf16", "znver4"), ("avx_vnni", "alderlake")]
)
def test_kernels_compile_for_newer_cpus(name, cpu, tmp_path):
    features = ",".join(f"+{feature}" for feature in ISAS[name].features)
    python("-c", COMPILE, name, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, XDG_CACHE_HOME=str(tmp_path))
    assert len(list(tmp_path.glob("hybrid-moe/kernels/*"))) == (4 if name == "amx" else 3)
