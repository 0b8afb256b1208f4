"""Decode steps, captured as NPU graphs."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from engine import sdk
from engine.contract import Bucket
from engine_ascend._attention import Call, Meta
from engine_ascend._device import NpuDevice


class NpuGraphCompiler(sdk.GraphCompiler):
    """A graph holds one attention call a layer. The rare step that needs more runs eagerly."""

    def __init__(self, device: NpuDevice) -> None:
        super().__init__(lambda: NpuGraph(device.npu, self._pool))
        self._device = device

    @cached_property
    def _pool(self) -> Any:
        return self._device.npu.graph_pool_handle()

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        if bucket is None or len(_calls(example_inputs)) > 1:
            return fn
        replay = super().compile(fn, example_inputs, bucket, cache_dir)
        return lambda *inputs: (fn if len(_calls(inputs)) > 1 else replay)(*inputs)


class NpuGraph:
    def __init__(self, npu: Any, pool: Any) -> None:
        self._npu, self._pool = npu, pool
        self._graph = npu.NPUGraph()

    def capture(self, run: Callable[[], Tensor]) -> Tensor:
        with self._npu.graph(self._graph, pool=self._pool, auto_dispatch_capture=True):
            return run()

    def replay(self, inputs: tuple[Any, ...]) -> None:
        # The update runs on a stream of its own, and must not overtake the previous replay.
        self._npu.current_stream().synchronize()
        # Lists on the host are frozen at capture. One entry serves every layer.
        lengths = [{"actual_seq_lengths_kv": call.context_lens} for call in _calls(inputs)]
        self._graph.update(cpu_update_input=lengths)
        self._graph.replay()


def _calls(inputs: tuple[Any, ...]) -> list[Call]:
    meta = inputs[-1]
    return meta.fused.calls if isinstance(meta, Meta) and meta.fused else []
