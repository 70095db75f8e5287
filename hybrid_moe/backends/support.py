"""Which backend can run which experts on which GPU, and why not. Our own kernels run every format."""

import ctypes
import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from cpu_kernels.layout import ExpertLayout, Format

GPU_BACKENDS = "triton", "humming", "cutlass"
HUMMING_VERSION = "0.1.19"
_FIRST_DRIVERS = {12: 525, 13: 580}  # the first release of the driver for each CUDA

Capability = tuple[int, int]


class CudaVersion(NamedTuple):
    major: int
    minor: int


def driver_version() -> CudaVersion | None:
    """The newest CUDA that the installed NVIDIA driver runs, or None if there is no driver.

    This is through ctypes, since it must answer where cuda-bindings is absent or is itself too new for the driver.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed or not version.value else CudaVersion(version.value // 1000, version.value % 1000 // 10)


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def why_no_gpu() -> str | None:
    """And how to mend it, where the machine has an NVIDIA driver."""
    if torch.version.cuda is not None:
        with warnings.catch_warnings(action="ignore"):  # torch's own says less than the reasons below
            if torch.cuda.is_available():
                return None
    driver = driver_version()
    if torch.version.cuda is None:
        fix = " (install a CUDA build: https://pytorch.org/get-started/locally)" if driver else ""
        return f"this build of torch has no CUDA support{fix}"
    if driver is None:
        return "there is no NVIDIA driver"
    if _gpus_are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    needed = int(torch.version.cuda.partition(".")[0])
    if driver.major < needed:
        release = f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else ""
        return (
            f"the NVIDIA driver runs CUDA up to {driver.major}.{driver.minor}, and this build of torch needs CUDA "
            f"{needed} (update the driver{release}, or install torch for CUDA {driver.major} from "
            "https://pytorch.org/get-started/locally)"
        )
    return (
        "the NVIDIA driver is installed but gives torch no GPU (see what nvidia-smi says; a driver that was just "
        "updated needs a reboot, and a container needs --gpus all)"
    )


def has_unusable_gpu() -> bool:
    """Whether this machine's owner probably expects a GPU to be used, and torch cannot."""
    return driver_version() is not None and not _gpus_are_hidden() and why_no_gpu() is not None


def _installed_version(distribution: str) -> str | None:
    return next((installed.version for installed in importlib.metadata.distributions(name=distribution)), None)


def why_absent(name: str, device: torch.device) -> str | None:
    """What this machine lacks. The libraries serve experts only, beside our Triton kernels."""
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "it needs a GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (a CUDA build of torch brings it)"
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"it needs compute capability 8.0, and {torch.cuda.get_device_name(device)} has {major}.{minor}"
    if not _installed_version("cuda-bindings"):
        return "cuda-bindings is not installed (pip install cuda-bindings)"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler (on Debian or Ubuntu: apt install gcc)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h (on Debian or Ubuntu: apt install python3-dev)"
    if name == "humming" and _installed_version("humming-kernels") != HUMMING_VERSION:
        return f'it is not installed (pip install "humming-kernels[cu13]=={HUMMING_VERSION}")'
    return None


def _why_format_unfit(name: str, form: Format, activations: str) -> str | None:
    if name == "humming" and (not form.integer or form.zeros or form.ordered or form.scale != activations):
        return f"it takes symmetric integers with {activations} scales, and not {form}"
    fp8_by_channel = form.element == form.activations == "fp8" and not form.group
    if name == "cutlass" and (activations != "bfloat16" or not (fp8_by_channel or form.element == activations)):
        return f"it takes bfloat16, or W8A8 FP8 by tensor or channel, and not {form} with {activations} activations"
    return None


def why_unfit(name: str, layout: ExpertLayout, dtype: torch.dtype, capability: Capability | None) -> str | None:
    """What is wrong with these experts and activations, or with a GPU of this capability if one is known."""
    if name == "triton":
        return None
    if layout.biased or layout.adapters:
        return "it takes no biases and no adapters"
    if not layout.gated:
        return "it takes no experts without a gate"
    if layout.gate_format or any(form.composite for form in layout.formats):
        return f"it does not take {' with '.join(map(str, layout.formats))}"
    for form in layout.formats:
        if reason := _why_format_unfit(name, form, str(dtype).removeprefix("torch.")):
            return reason
    if name == "cutlass" and layout.up_format.element != layout.down_format.element:
        return "it takes one format for all of an expert"
    hidden_step, intermediate_step = (256, 128) if name == "humming" else (32, 32)
    cut_groups = layout.hidden % (layout.up_format.group or 1) or layout.intermediate % (layout.down_format.group or 1)
    if layout.hidden % hidden_step or layout.intermediate % intermediate_step or cut_groups:
        return (
            "it takes hidden and intermediate sizes of whole groups, "
            f"that are multiples of {hidden_step} and {intermediate_step}"
        )
    if name == "cutlass" and capability and capability[0] != 9:
        return f"it needs compute capability 9, and not {capability[0]}.{capability[1]}"
    return None


def why_not(name: str, layout: ExpertLayout, dtype: torch.dtype, device: torch.device) -> str | None:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    reasons = why_absent(name, device), why_unfit(name, layout, dtype, capability)
    return ", and ".join(filter(None, reasons)) or None
