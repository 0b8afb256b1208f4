"""Graph capture, for a device that can record its kernels once and replay them."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.contract import Bucket, Compiler


class Graph(Protocol):
    """The device's own graph class, as `GraphCompiler` needs it."""

    def capture(self, run: Callable[[], Tensor]) -> Tensor:
        """Record `run`, and return the tensor that each replay will write its result to."""

    def replay(self, inputs: tuple[Any, ...]) -> None:
        """Run the recording. The tensors of `inputs` are in place; its host values are not."""


class GraphCompiler(Compiler):
    """Captures one graph for each bucket, and runs other shapes eagerly.

    The inputs' tensors may be nested in tuples, named tuples, lists and dicts. All graphs write
    their result to the same memory, so it lasts until the next call of any of them.
    """

    def __init__(self, new_graph: Callable[[], Graph]) -> None:
        self._new_graph = new_graph
        self._results: Tensor | None = None

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        if bucket is None:
            return fn
        recorded = tree_map_only(Tensor, Tensor.clone, example_inputs)
        buffers = _tensors(recorded)
        # Kernels that are built or tuned on first use cannot be while recording.
        result = self._place_for(fn(*recorded))
        graph = self._new_graph()
        output = graph.capture(lambda: result.copy_(fn(*recorded)))

        @wraps(fn)  # Keeps it alive: the graph has only the addresses of its weights and cache.
        def replay(*inputs: Any) -> Tensor:
            for buffer, value in zip(buffers, _tensors(inputs), strict=True):
                buffer.copy_(value, non_blocking=True)
            graph.replay(inputs)
            return output

        return replay

    def fingerprint(self) -> str:
        return "graphs last as long as their process"

    def _place_for(self, result: Tensor) -> Tensor:
        """Logits kept for each bucket would add up to a gigabyte. The largest comes first."""
        size, kept = result.numel(), self._results
        if kept is None or len(kept) < size or kept.dtype != result.dtype:
            kept = self._results = result.new_empty(size)
        return kept[:size].view(result.shape)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
