"""The little that `TorchWorker` needs to know of a device."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

from engine.contract import WorkerConfig
from engine.sdk._host_memory import host_cache_bytes

Result = TypeVar("Result")


class TorchDevice:
    """The CPU. A plugin overrides what differs on its device; the constructor must not touch it."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.dtype: torch.dtype = getattr(torch, config.dtype)

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    def select(self) -> None:
        """Make this the thread's device. It is called first."""

    def join_ranks(self) -> None:
        """Join the other ranks' process group. It follows `select`, if there are other ranks."""
        torch.distributed.init_process_group(
            self.config.capabilities.collective_backend,
            init_method=self.config.rendezvous,
            rank=self.config.rank,
            world_size=self.config.world_size,
        )

    def cache_bytes(self, block_bytes: int, run_largest_step: Callable[[], None]) -> int:
        """The memory left for the KV cache, once the weights are loaded.

        `block_bytes` is one block over all layers. With cache groups or slots of state, it is what
        one request of full length needs, spread over that request's blocks.

        A device that measures its peak use of memory calls `run_largest_step` to cause it.
        """
        return host_cache_bytes(self.config, block_bytes)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """The array on the device. The caller does not change it afterwards."""
        return torch.from_numpy(array).to(self.torch_device)

    def download(
        self, tensors: Mapping[str, torch.Tensor], into: Callable[..., Result]
    ) -> Future[Result]:
        """`into(**arrays)`, once the tensors are computed. Override it so as not to wait here."""
        future: Future[Result] = Future()
        future.set_result(into(**{name: tensor.cpu().numpy() for name, tensor in tensors.items()}))
        return future

    def synchronize(self) -> None:
        """Finish all work that was enqueued."""

    def release(self) -> None:
        """Give memory back, after the worker has dropped its tensors. Called only if selected."""
