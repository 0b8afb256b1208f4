"""The GPU, and its simulation on the CPU. ROCm's torch calls its device `cuda` too."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from subprocess import CalledProcessError
from typing import Any, TypeVar

import torch
import triton
from numpy.typing import NDArray

from engine import sdk
from engine.contract import EngineError, Unsupported, WorkerConfig
from engine_triton._estimate import graph_bytes

Result = TypeVar("Result")

# Left free in any case: the driver loads kernels as they are first used.
_RESERVED_BYTES = 256 << 20
# Of a recurrent layer's state. Two are alive at once, and the pool may not reuse a third's memory.
_STATE_COPIES = 3


class Gpu(sdk.TorchDevice):
    """All work goes to one stream, in order. Only the thread that hands out results waits."""

    programs = 2048
    """Triton programs that fill the GPU: several for each compute unit."""

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        self._free_at_start = 0
        self._results_thread: ThreadPoolExecutor | None = None

    @cached_property
    def _index(self) -> int:
        """torch's number for this rank's GPU. torch also counts those that the probe left out."""
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if count <= self.config.device_index:
            raise EngineError(
                f"torch {torch.__version__} can use {count} GPUs, and this worker needs number "
                f"{self.config.device_index}. Check that this build of torch suits the GPU and its "
                "driver; `engine doctor` shows both."
            )
        probed = {device.architecture for device in self.config.probe.devices}

        def left_out(index: int) -> tuple[bool, bool]:
            integrated = torch.cuda.get_device_properties(index).is_integrated
            return _architecture(index) not in probed, bool(integrated)

        return sorted(range(count), key=left_out)[self.config.device_index]

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda", self._index)

    @property
    def architecture(self) -> str:
        return _architecture(self._index)

    def select(self) -> None:
        torch.cuda.set_device(self._index)
        if self.dtype == torch.bfloat16 and self.architecture.startswith("sm_7"):
            raise Unsupported(
                f"This GPU ({self.architecture}) has no bfloat16. Use --dtype float16."
            )
        _start_triton()
        self._free_at_start, _ = torch.cuda.mem_get_info(self._index)

    def cache_bytes(self, block_bytes: int, run_largest_step: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._index)
        run_largest_step()
        torch.cuda.empty_cache()
        peak = torch.cuda.max_memory_reserved(self._index)
        step = peak - torch.cuda.memory_reserved(self._index)
        # The driver's figure also counts what torch does not: kernels, BLAS and collectives.
        free, total = torch.cuda.mem_get_info(self._index)
        taken = self._free_at_start - free
        allowed = min(total * self.config.memory_utilization - taken, free - _RESERVED_BYTES)
        graphs = graph_bytes(self.config, step)
        return max(0, int(allowed) - step - graphs - self._state_copies_bytes())

    def _state_copies_bytes(self) -> int:
        """A graph works on copies of one layer's states. The largest step has few sequences."""
        if not self.config.model.states:
            return 0
        sizes = map(sdk.TorchRecurrence(self).slot_bytes, self.config.model.states)
        sequences = (bucket.sequences for bucket in self.config.capabilities.buckets)
        return _STATE_COPIES * max(sizes) * max(sequences, default=0)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        # torch reuses a pinned buffer only after the copies from it have finished.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def download(
        self, tensors: Mapping[str, torch.Tensor], into: Callable[..., Result]
    ) -> Future[Result]:
        pinned = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        copied = torch.cuda.Event(blocking=True)
        copied.record()

        def result() -> Result:
            copied.synchronize()
            return into(**{name: tensor.numpy().copy() for name, tensor in pinned.items()})

        if self._results_thread is None:
            # A thread that has chosen no device would open a context on GPU 0.
            self._results_thread = ThreadPoolExecutor(
                1, "engine-results", initializer=torch.cuda.set_device, initargs=(self._index,)
            )
        return self._results_thread.submit(result)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def release(self) -> None:
        if self._results_thread is not None:
            self._results_thread.shutdown()
        super().release()
        torch.cuda.empty_cache()


class SimulatedGpu(sdk.TorchDevice):
    """The CPU, with Triton's interpreter running the kernels."""

    programs = 1

    @property
    def architecture(self) -> str:
        return self.config.probe.devices[self.config.device_index].architecture

    def select(self) -> None:
        if not triton.knobs.runtime.interpret:
            raise EngineError(
                "A simulated GPU needs Triton's interpreter. Set TRITON_INTERPRET=1 before the "
                "worker's process starts, as `Capabilities.environments` asks."
            )
        from engine_triton._interpreter import configure_interpreter

        configure_interpreter()


def _start_triton() -> None:
    """Triton builds a C module on first use. If that fails, fail before the weights are read."""
    try:
        triton.runtime.driver.active.get_current_target()
    except AssertionError as error:  # Its search for NVIDIA's library ends in an `assert`.
        raise EngineError(
            f"Triton cannot start: {error}\nIt needs the driver's libcuda.so.1. Run `sudo "
            "ldconfig`, or set TRITON_LIBCUDA_PATH to the folder that holds that file."
        ) from error
    except (RuntimeError, OSError, CalledProcessError) as error:
        raise EngineError(
            f"Triton cannot start: {error}\nIt needs a C compiler, Python's headers "
            "(sudo apt install gcc python3-dev), and a TRITON_CACHE_DIR that it may write to."
        ) from error


def _architecture(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def device_for(config: WorkerConfig) -> Gpu | SimulatedGpu:
    return SimulatedGpu(config) if config.simulate else Gpu(config)
