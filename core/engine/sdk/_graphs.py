"""Graph capture, for a device that can record its kernels once and replay them."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.contract import Bucket, Compiler
from engine.sdk._model_step import ExtraInputs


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
        self.__results, self.__embeddings = _SharedBuffer(), _SharedBuffer()

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        if bucket is None:
            return fn
        extra = (value for value in example_inputs if isinstance(value, ExtraInputs))
        embeddings = next((value.input_embeddings for value in extra), None)

        def static_copy(tensor: Tensor) -> Tensor:
            if tensor is embeddings:
                return self.__embeddings.view_like(tensor).copy_(tensor)
            return tensor.clone()

        recorded = tree_map_only(Tensor, static_copy, example_inputs)
        buffers = _tensors(recorded)
        # Kernels that are built or tuned on first use cannot be while recording.
        result = self.__results.view_like(fn(*recorded))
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


class _SharedBuffer:
    """One buffer for all graphs: logits or embeddings for each would add up to a gigabyte."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None

    def view_like(self, tensor: Tensor) -> Tensor:
        """Buckets are compiled largest first, so the buffer is allocated once."""
        size, buffer = tensor.numel(), self._buffer
        if buffer is None or len(buffer) < size or buffer.dtype != tensor.dtype:
            buffer = self._buffer = tensor.new_empty(size)
        return buffer[:size].view(tensor.shape)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
