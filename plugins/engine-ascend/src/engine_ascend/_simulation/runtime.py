"""A stand-in for the module `torch.npu`. Work is done at once, so there is nothing to wait for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine_ascend._simulation.operators import NAMESPACE, require

_READS_ON_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Stream(threading.local):
    replaying = False
    """Whether an NPU could still be busy with a graph."""

    def synchronize(self) -> None:
        self.replaying = False


_STREAM = Stream()


def current_stream() -> Stream:
    return _STREAM


def synchronize() -> None:
    _STREAM.synchronize()


def set_device(device: int) -> None:
    require(device in (0, 1), "the device exists")


def set_compile_mode(jit_compile: bool = False) -> None:
    require(not jit_compile, "kernels are prebuilt, or the rotary operator has narrower limits")


def empty_cache() -> None:
    """The CPU's allocator keeps nothing."""


def graph_pool_handle() -> object:
    return object()


class Event:
    _recorded = False

    def record(self) -> None:
        self._recorded = True

    def synchronize(self) -> None:
        require(self._recorded, "an event is recorded before it is waited for")


class _Kernel(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class NPUGraph:
    """Replays the captured operators on the captured tensors. No Python code runs again, so each
    value that came from the host stays as it was at capture."""

    def __init__(self) -> None:
        self.kernels: list[_Kernel] = []
        self.auto_dispatch_capture = False

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        require(self.auto_dispatch_capture, "a graph to update has auto_dispatch_capture")
        require(not _STREAM.replaying, "the last replay has ended before an update")
        attention = NAMESPACE.npu_fused_infer_attention_score.default
        kernels = [kernel for kernel in self.kernels if kernel.operator is attention]
        if len(cpu_update_input) == 1:
            cpu_update_input = cpu_update_input * len(kernels)
        for kernel, changes in zip(kernels, cpu_update_input, strict=True):
            kernel.kwargs.update({key: changes[key] for key in changes if key in kernel.kwargs})

    def replay(self) -> None:
        _STREAM.replaying = True
        for operator, args, kwargs, result in self.kernels:
            fresh = operator(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(new, torch.ScriptObject):
                    torch.distributed.Work.unbox(new).wait()
                elif isinstance(new, Tensor) and new.data_ptr() != kept.data_ptr():
                    kept.copy_(new)


class _Recorder(TorchDispatchMode):
    def __init__(self, kernels: list[_Kernel]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kernels = kernels

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Indexing by integers has the tag only because indexing by booleans shares the operator.
        gathers = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        require(
            gathers or _READS_ON_HOST.isdisjoint(func.tags),
            f"a captured step reads no tensor on the host, as {func} does",
        )
        kwargs = dict(kwargs or {})
        result = func(*args, **kwargs)
        self._kernels.append(_Kernel(func, args, kwargs, result))
        return result


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: object = None, *, auto_dispatch_capture: bool = False
) -> Iterator[None]:
    synchronize()
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    with _Recorder(npu_graph.kernels):
        yield
