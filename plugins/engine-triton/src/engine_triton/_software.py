"""Checks the installed torch and Triton, without importing either."""

from typing import Literal

from engine import sdk
from engine.contract import Host, Probe

# Triton comes with torch, under a name that has changed over time.
_TRITON_PACKAGES = {
    "cuda": ("triton", "pytorch-triton"),
    "rocm": ("triton", "triton-rocm", "pytorch-triton-rocm"),
}
_LABELS = {"cuda": "CUDA", "rocm": "ROCm"}


def check_software(
    host: Host, gpu: sdk.Accelerator, wanted: Literal["cuda", "rocm"], install_torch: str
) -> Probe | None:
    """What is wrong, unless that build of torch and its Triton are installed."""
    build, label = sdk.torch_build(host), _LABELS[wanted]
    if build is None:
        reason = "torch is not installed"
    elif build != wanted:
        reason = f"torch {host.packages['torch']} is a {build.upper()} build, not a {label} build"
    elif not any(name in host.packages for name in _TRITON_PACKAGES[wanted]):
        reason = f"Triton is not installed, though it comes with the {label} build of torch"
    else:
        return None
    return gpu.unfit(reason, install_torch)


def triton_version(host: Host) -> str | None:
    names = (name for names in _TRITON_PACKAGES.values() for name in names)
    return next((host.packages[name] for name in names if name in host.packages), None)
