"""The stack of libtorch-neuronx-lite: `torch.compile` hands one whole graph to a backend."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from engine.contract import Bucket, Compiler, EngineError
from engine_neuron._compiler_limits import checking_backend
from engine_neuron._device import NeuronDevice

logger = logging.getLogger(f"engine.{__name__}")

# torch counts every bucket as a recompilation of the one step function, and gives up after 8.
_GRAPH_LIMIT = 1 << 16
# One rank compiles a graph while the others wait. AWS's guides all raise the default of 600.
_COMPILATION_SECONDS = 3600


class LiteDevice(NeuronDevice):
    @property
    def torch_device(self) -> torch.device:
        return torch.device(f"neuron:{self.config.device_index}")

    def start(self) -> None:
        self.prepare_sdk("NEURON_LIBTORCH_CACHE_ROOT")
        os.environ.setdefault("NEURON_LIBTORCH_COMPILATION_TIMEOUT", str(_COMPILATION_SECONDS))
        # It registers the device, the runtime's class and the backend.
        import libtorch_neuronx_lite  # noqa: F401

        if not distributed.is_initialized():
            # AWS's own server has a group by now, even with one rank.
            store = distributed.HashStore()  # type: ignore[attr-defined]
            distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        torch.classes.neuron.Runtime().initialize()
        logger.info("Graphs are compiled by torch.compile, with libtorch-neuronx-lite.")

    def compiler(self) -> Compiler:
        # This backend takes flags only as an option, so the user's variable goes there too.
        return DynamoCompiler(self, "neuron_libtorch", {"compiler_args": self.compiler_flags()})


class SimulatedDevice(NeuronDevice):
    """The CPU, with a backend that takes only graphs that a NeuronCore would."""

    def start(self) -> None:
        logger.info("Graphs are traced by torch.compile, and run on the CPU.")

    def compiler(self) -> Compiler:
        return DynamoCompiler(self, checking_backend)


class DynamoCompiler(Compiler):
    def __init__(
        self,
        device: NeuronDevice,
        backend: str | Callable[..., Any],
        options: dict[str, Any] | None = None,
    ) -> None:
        self._device, self._backend, self._options = device, backend, options

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        graph = torch.compile(
            fn, backend=self._backend, options=self._options, fullgraph=True, dynamic=False
        )

        @torch.no_grad()
        def step(*inputs: Any) -> Any:
            with torch.compiler.set_stance("fail_on_recompile"):
                return graph(*inputs).cpu()

        limits = {"recompile_limit": _GRAPH_LIMIT, "accumulated_recompile_limit": _GRAPH_LIMIT}
        try:
            with torch.no_grad(), torch._dynamo.config.patch(limits):
                graph(*example_inputs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise EngineError(f"{bucket} did not compile. {error.inner_exception}") from error
        return step

    def fingerprint(self) -> str:
        return self._device.fingerprint("torch.compile")
