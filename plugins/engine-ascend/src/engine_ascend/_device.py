"""One NPU, and the only place that chooses between torch-npu and its stand-ins."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine import sdk
from engine.contract import EngineError, Unsupported

Result = TypeVar("Result")

_SETTINGS_THAT_BREAK_GRAPHS = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}


class NpuDevice(sdk.TorchDevice):
    _results_thread: ThreadPoolExecutor | None = None

    @property
    def npu(self) -> Any:
        """`torch.npu`: devices, streams, memory and graphs."""
        return self._vendor[0]

    @property
    def operators(self) -> Any:
        """`torch.ops.npu`."""
        return self._vendor[1]

    @cached_property
    def _vendor(self) -> tuple[Any, Any]:
        if self.config.simulate:
            from engine_ascend._simulation import operators, runtime

            return runtime, operators.NAMESPACE
        try:
            import torch_npu
        except (ImportError, OSError, RuntimeError) as error:
            raise EngineError(
                f"torch-npu did not load: {error}. Source CANN's set_env.sh, and run "
                "`engine doctor` to see what else is missing."
            ) from error
        return torch_npu.npu, torch.ops.npu

    @cached_property
    def torch_device(self) -> torch.device:
        if self.config.simulate:
            return torch.device("cpu")
        _ = self._vendor  # torch learns the name `npu` from that import.
        return torch.device("npu", self.config.device_index)

    def select(self) -> None:
        if self.config.capabilities.buckets:
            _check_graphs_can_be_captured()
        index = self.config.device_index
        try:
            self.npu.set_device(index)
        except RuntimeError as error:
            raise EngineError(_set_device_error(error)) from error
        # Prebuilt kernels only: otherwise each new shape would be compiled while serving.
        self.npu.set_compile_mode(jit_compile=False)
        # CANN keeps the current device for each thread.
        self._results_thread = ThreadPoolExecutor(1, "engine-ascend", self.npu.set_device, (index,))

    def cache_bytes(self, block_bytes: int, run_largest_step: Callable[[], None]) -> int:
        if self.config.simulate:
            return super().cache_bytes(block_bytes, run_largest_step)
        return self.measured_cache_bytes(run_largest_step)

    def measured_cache_bytes(self, run_largest_step: Callable[[], None]) -> int:
        self.npu.empty_cache()
        self.npu.reset_peak_memory_stats()
        run_largest_step()
        self.npu.empty_cache()
        activations = self.npu.max_memory_reserved() - self.npu.memory_reserved()
        # Read after the step, so that it counts the buffers that CANN and HCCL make on first use.
        free, total = self.npu.mem_get_info()
        return int(total * self.config.memory_utilization - (total - free) - activations)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._staged(torch.from_numpy(array)).to(self.torch_device, non_blocking=True)

    def download(
        self, tensors: Mapping[str, Tensor], into: Callable[..., Result]
    ) -> Future[Result]:
        assert self._results_thread is not None, "select comes first"
        staged = {name: self._staged(tensor) for name, tensor in tensors.items()}
        copied = self.npu.Event()
        copied.record()

        def finish() -> Result:
            copied.synchronize()
            return into(**{name: tensor.numpy().copy() for name, tensor in staged.items()})

        return self._results_thread.submit(finish)

    def synchronize(self) -> None:
        self.npu.synchronize()

    def release(self) -> None:
        if self._results_thread is not None:
            self._results_thread.shutdown()
        super().release()
        self.npu.empty_cache()

    def _staged(self, tensor: Tensor) -> Tensor:
        """A copy in pinned memory, to and from which the NPU copies while the host goes on."""
        pinned = not self.config.simulate
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned)
        return staged.copy_(tensor, non_blocking=True)


def _set_device_error(error: RuntimeError) -> str:
    if "500001" in str(error):  # Opening a device starts CANN's compiler, which imports Python.
        return (
            f"CANN failed to start its operator compiler: {error}\nThe usual cause is not the card "
            "but CANN's own Python code. It needs the packages of this plugin's `npu` extra, and "
            "before CANN 9.0 it may not run on numpy 2, which the engine needs. Install CANN 9.1 "
            "with the operator package for this chip, and source its set_env.sh."
        )
    return (
        f"The NPU could not be opened: {error}. See with `npu-smi info` whether it is healthy, "
        "and whether another container holds it."
    )


def _check_graphs_can_be_captured() -> None:
    """In the worker, since on a cluster its variables are not those of the command."""
    for name, value in _SETTINGS_THAT_BREAK_GRAPHS.items():
        if os.environ.get(name, "").strip() == value:
            raise Unsupported(
                f"NPU graphs cannot be captured with {name}={value}. "
                "Unset it, or drop --platform-option graphs=true."
            )
