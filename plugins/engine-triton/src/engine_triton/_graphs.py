"""The graph classes for `sdk.GraphCompiler`: CUDA and HIP graphs, and their simulation."""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, distributed


class DeviceGraphs:
    """Makes graphs that share one pool of memory, which is safe as they run one at a time."""

    def __init__(self) -> None:
        self.captured: WeakSet[DeviceGraph] = WeakSet()

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        """The default stream cannot capture, and a pool is reused only within one stream."""
        return torch.cuda.Stream()

    def new_graph(self) -> "DeviceGraph":
        return DeviceGraph(self)


class DeviceGraph:
    def __init__(self, graphs: DeviceGraphs) -> None:
        self._graphs = graphs
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, run: Callable[[], Tensor]) -> Tensor:
        stream = self._graphs.stream
        # BLAS sets up a handle and a workspace for each stream, and cannot during capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        _wait_for_watchdog()
        # A pool dies with its last graph, so it is taken from one that is alive.
        pool = next((other._graph.pool() for other in self._graphs.captured), None)
        # Other threads may still make calls that are illegal during capture.
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            result = run()
        self._graphs.captured.add(self)
        return result

    def replay(self, inputs: tuple[Any, ...]) -> None:
        self._graph.replay()


def _wait_for_watchdog() -> None:
    """torch's watchdog polls each collective's event until it has seen it finish.

    HIP refuses that while the event's stream captures, and the watchdog then aborts the process.
    Synchronising is not enough, as the watchdog looks only ten times a second.
    """
    if distributed.is_initialized():
        distributed.distributed_c10d._get_default_group()._wait_for_pending_works()


class RerunGraph:
    """Reruns the captured function on the captured buffers. Host values stay as captured."""

    def capture(self, run: Callable[[], Tensor]) -> Tensor:
        self._run = run
        self._result = run()
        return self._result

    def replay(self, inputs: tuple[Any, ...]) -> None:
        self._result.copy_(self._run())
