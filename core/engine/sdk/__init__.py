"""What a plugin may reuse. Each name is imported on first use, so a probe does not load torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.sdk._accelerator import Accelerator as Accelerator
    from engine.sdk._array_worker import ArrayWorker as ArrayWorker
    from engine.sdk._attention import ReferenceAttention as ReferenceAttention
    from engine.sdk._batches import padded as padded
    from engine.sdk._batches import scratch_batch as scratch_batch
    from engine.sdk._batches import smallest_bucket as smallest_bucket
    from engine.sdk._batches import token_slots as token_slots
    from engine.sdk._compile_cache import compile_cache_dir as compile_cache_dir
    from engine.sdk._device import TorchDevice as TorchDevice
    from engine.sdk._eager import EagerCompiler as EagerCompiler
    from engine.sdk._graphs import Graph as Graph
    from engine.sdk._graphs import GraphCompiler as GraphCompiler
    from engine.sdk._host_memory import host_cache_bytes as host_cache_bytes
    from engine.sdk._host_reading import PciDevice as PciDevice
    from engine.sdk._host_reading import pci_devices as pci_devices
    from engine.sdk._host_reading import torch_build as torch_build
    from engine.sdk._numpy_sampler import NumpySampler as NumpySampler
    from engine.sdk._ops import TorchOps as TorchOps
    from engine.sdk._recurrence import TorchRecurrence as TorchRecurrence
    from engine.sdk._sampler import Sampler as Sampler
    from engine.sdk._worker import TorchWorker as TorchWorker

_MODULES = {
    "Accelerator": "_accelerator",
    "ArrayWorker": "_array_worker",
    "EagerCompiler": "_eager",
    "Graph": "_graphs",
    "GraphCompiler": "_graphs",
    "NumpySampler": "_numpy_sampler",
    "PciDevice": "_host_reading",
    "ReferenceAttention": "_attention",
    "Sampler": "_sampler",
    "TorchDevice": "_device",
    "TorchOps": "_ops",
    "TorchRecurrence": "_recurrence",
    "TorchWorker": "_worker",
    "compile_cache_dir": "_compile_cache",
    "host_cache_bytes": "_host_memory",
    "padded": "_batches",
    "pci_devices": "_host_reading",
    "scratch_batch": "_batches",
    "smallest_bucket": "_batches",
    "token_slots": "_batches",
    "torch_build": "_host_reading",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
