# The public names. `__init__.py` reads this file.

from ._accelerator import Accelerator as Accelerator
from ._array_worker import ArrayWorker as ArrayWorker
from ._attention import ReferenceAttention as ReferenceAttention
from ._batches import padded as padded
from ._batches import scratch_batch as scratch_batch
from ._batches import smallest_bucket as smallest_bucket
from ._batches import token_slots as token_slots
from ._compile_cache import compile_cache_dir as compile_cache_dir
from ._device import TorchDevice as TorchDevice
from ._eager import EagerCompiler as EagerCompiler
from ._graphs import Graph as Graph
from ._graphs import GraphCompiler as GraphCompiler
from ._host_info import PciDevice as PciDevice
from ._host_info import pci_devices as pci_devices
from ._host_info import torch_build as torch_build
from ._host_memory import host_cache_bytes as host_cache_bytes
from ._numpy_sampler import NumpySampler as NumpySampler
from ._ops import TorchOps as TorchOps
from ._recurrence import TorchRecurrence as TorchRecurrence
from ._sampler import Sampler as Sampler
from ._sampler_memory import sampler_bytes as sampler_bytes
from ._worker import TorchWorker as TorchWorker
