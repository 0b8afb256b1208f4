"""The stack of torch-neuronx: torch-xla records a step, and compiles each graph that is new."""

import logging
import os
import shlex
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.contract import Bucket, Compiler, EngineError
from engine_neuron import _flags
from engine_neuron._device import NeuronDevice
from engine_neuron._ops import NeuronOps

logger = logging.getLogger(f"engine.{__name__}")


class XlaDevice(NeuronDevice):
    """A NeuronCore, or in simulation XLA's CPU device."""

    @cached_property
    def xla(self) -> Any:
        self.prepare_sdk("NEURON_COMPILE_CACHE_URL")
        os.environ[_flags.VARIABLE] = shlex.join(self.compiler_flags())
        # It loads torch-neuronx itself, where that is installed.
        import torch_xla.core.xla_model
        import torch_xla.debug.metrics

        return torch_xla

    @property
    def torch_device(self) -> torch.device:
        device: torch.device = self.xla.device()
        return device

    def start(self) -> None:
        model = self.xla.core.xla_model
        replicas = model.get_xla_supported_devices() if self.config.world_size > 1 else []
        model.set_replication(self.torch_device, replicas)
        logger.info("Graphs are compiled by lazy XLA, for %s.", self.xla.runtime.device_type())

    def synchronize(self) -> None:
        self.xla.sync(wait=True)

    def compiler(self) -> Compiler:
        return XlaCompiler(self)

    def ops(self) -> NeuronOps:
        return XlaOps(self)


class XlaOps(NeuronOps):
    device: XlaDevice

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # torch-xla makes a batch norm of torch's own, with 64-bit constants.
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        return self.rms_norm(centred, weight, eps).to(x.dtype) + bias

    def all_reduce(self, x: Tensor) -> Tensor:
        total: Tensor = self.device.xla.core.xla_model.all_reduce("sum", x)
        return total

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        # With the layout pinned, torch-xla would pad the parts and sum them.
        parts: Tensor = self.device.xla.core.xla_model.all_gather(x, dim=1, pin_layout=False)
        return parts[:, :width]


class XlaCompiler(Compiler):
    def __init__(self, device: XlaDevice) -> None:
        self._device = device

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        xla = self._device.xla
        metrics = xla.debug.metrics

        def run(*inputs: Any) -> Any:
            logits = fn(*inputs)
            # One graph gives the logits and the caches, and writes those over their old buffers.
            xla.sync()
            return logits.cpu()

        def step(*inputs: Any) -> Any:
            before = metrics.counter_value("UncachedCompile")
            logits = run(*inputs)
            if metrics.counter_value("UncachedCompile") != before:
                raise EngineError(
                    f"A step of {bucket} was compiled after warm-up, which takes minutes on a "
                    "NeuronCore. Its graph must depend on the bucket alone."
                )
            return logits

        xla.sync()
        known = set(metrics.executed_fallback_ops())
        run(*example_inputs)
        if on_host := set(metrics.executed_fallback_ops()) - known:
            raise EngineError(
                f"XLA ran {', '.join(sorted(on_host))} on the host, outside the graph. "
                "Use another model or platform."
            )
        return step

    def fingerprint(self) -> str:
        return self._device.fingerprint("xla")
