"""The base class of a NeuronCore under either stack."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from urllib.parse import urlsplit

import torch

from engine import sdk
from engine.contract import Compiler, WorkerConfig
from engine_neuron import _flags, _memory
from engine_neuron._ops import NeuronOps
from engine_neuron._stacks import search_path, xla_variables

_SIMULATED_CACHE_BYTES = 512 << 20


class NeuronDevice(sdk.TorchDevice, ABC):
    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        self.weight_bytes = 0

    @abstractmethod
    def start(self) -> None:
        """Load the SDK and take the core."""

    @abstractmethod
    def compiler(self) -> Compiler: ...

    def ops(self) -> sdk.TorchOps:
        return NeuronOps(self)

    def select(self) -> None:
        if self.config.world_size == 1:
            self.start()

    def join_ranks(self) -> None:
        super().join_ranks()
        # The runtime reads the rendezvous address once, so it starts only now.
        address = [self._free_address() if self.config.rank == 0 else ""]
        torch.distributed.broadcast_object_list(address)
        os.environ.setdefault("NEURON_RT_ROOT_COMM_ID", address[0])
        self.start()

    def cache_bytes(self, block_bytes: int, run_largest_step: Callable[[], None]) -> int:
        config = self.config
        one_request = (config.max_model_len // config.capabilities.block_size + 2) * block_bytes
        if config.simulate:
            spare = sdk.host_cache_bytes(config, block_bytes)
            return min(spare, max(_SIMULATED_CACHE_BYTES, one_request))
        return _memory.cache_bytes(config, self.weight_bytes, one_request)

    def compiler_flags(self) -> list[str]:
        return _flags.compiler_flags(self.config.probe, self.config, os.environ)

    def prepare_sdk(self, cache_variable: str) -> None:
        """Call before importing the SDK. It keys compiled graphs itself, so they share a folder."""
        os.environ.update(xla_variables(self.config.probe, self.config))
        os.environ["PATH"] = search_path(os.environ)
        os.environ.setdefault(cache_variable, str(self.config.cache_dir / "graphs"))

    def fingerprint(self, stack: str) -> str:
        probe = self.config.probe
        chips = sorted({device.architecture for device in probe.devices})
        return repr((stack, sorted(probe.versions.items()), chips, self.compiler_flags()))

    def _free_address(self) -> str:
        host = urlsplit(self.config.rendezvous or "").hostname or "127.0.0.1"
        with socket.create_server((host, 0)) as listener:
            return f"{host}:{listener.getsockname()[1]}"
