"""The worker, and the two parts that it is composed of."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.contract._capabilities import Bucket
from engine.contract._model import LayerSpec, ModelSource
from engine.contract._ops import Tensor
from engine.contract._step import Batch, Sampling, StepResult

Cache = TypeVar("Cache")
Meta = TypeVar("Meta")


@dataclass(frozen=True, kw_only=True)
class CacheBudget:
    """What a loaded worker can spare for the KV cache. Core learns bytes from this alone."""

    free_bytes: int
    """What the cache may take, unless the user names a size."""
    block_bytes: int
    """One block, over all layers of cache group 0, which is all layers unless there are groups."""
    group_block_bytes: tuple[int, ...] = ()
    """With `Feature.CACHE_GROUPS`: the same for the groups from 1 on. Since 1.1."""
    slot_bytes: int = 0
    """One slot, over all of `ModelSpec.states`. Slots also come out of `free_bytes`. Since 1.1."""


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    num_blocks: int
    """Block ids run from 0, which is `SCRATCH_BLOCK`, to one less than this."""
    group_blocks: tuple[int, ...] = ()
    """The same for the cache groups from 1 on. Each has ids of its own. Since 1.1."""
    num_slots: int = 0
    """For a model with `states`: slots run from 0, which is scratch. Since 1.1."""


class Worker(ABC):
    """Runs one rank of a model on one device. It never hears of requests, only of batches.

    Core calls `load`, `allocate`, then `forward` and `sample` in turns, and `close`, all from one
    thread. Raise `EngineError` for a failure that the user can fix.
    """

    @abstractmethod
    def load(self, model: ModelSource) -> CacheBudget:
        """Take the device and put the weights on it."""

    @abstractmethod
    def allocate(self, plan: CachePlan) -> None:
        """Allocate the cache, then warm every bucket. Nothing may compile after this returns."""

    @abstractmethod
    def forward(self, batch: Batch) -> None:
        """Run the model, and keep the logits for `sample`. It may only enqueue the work.

        With `Feature.OVERLAP`, core may wait for the step before to finish, and only then `sample`.
        """

    @abstractmethod
    def sample(self, sampling: Sampling) -> Future[StepResult]:
        """Choose a token in each row of the last `forward`.

        The future must complete with no further call, and its arrays stay valid after later steps.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the device. It may be called twice, and before or after a failed `load`."""


class SupportsPooling(Protocol):
    """What `Feature.POOLING` adds to a `Worker`. Since 1.1."""

    def read_outputs(self) -> Future[NDArray[np.float32]]:
        """The `[R, output_size]` rows of the last `forward`. Core calls it in place of `sample`.

        The future must complete with no further call, and its array stay valid after later steps.
        R may be as large as T, but never exceeds `WorkerConfig.max_logit_rows`.
        """


class AttentionBackend(ABC, Generic[Tensor, Cache, Meta]):
    """Owns the layout of the paged KV cache, and attends over it.

    `Tensor` is that of the plugin's `Ops`. `Cache` and `Meta` are the plugin's own types.
    """

    @abstractmethod
    def block_bytes(self, layer: LayerSpec) -> int:
        """The size of one block of that layer, keys and values together."""

    @abstractmethod
    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        """The cache of one layer."""

    @abstractmethod
    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        """Work out, on the host and once a step, all that `attend` needs to know of the batch.

        The batch comes unpadded. With a bucket, the result's shapes depend on the bucket alone,
        and `attend` gets `bucket.tokens` tokens: the batch's, then padding, whose keys and values
        belong in `SCRATCH_BLOCK`.
        """

    @abstractmethod
    def attend(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, cache: Cache, meta: Meta
    ) -> Tensor:
        """Write `k` and `v` to the cache in place, then attend causally to past and new tokens.

        `q` is `[T, heads, head_size]`; `k` and `v` are `[T, kv_heads, head_size]`. Only their last
        axis is sure to be contiguous. Returns `[T, heads * head_size]`.

        In place means that `cache` holds them afterwards. Where arrays are immutable, make it a
        list or a dict, and replace its items: `cache[0] = cache[0].at[slots].set(k)`.
        """


class SupportsSinks(Protocol[Tensor]):
    """What `Feature.ATTENTION_SINKS` adds to an `AttentionBackend`. Since 1.1."""

    def attend_with_sinks(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        cache: Any,
        meta: Any,
    ) -> Tensor:
        """As `attend`, with the sinks of `AttendWithSinks`."""


class Compiler(ABC):
    """Turns a step function into something that the device runs fast."""

    @abstractmethod
    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        """Return a callable that does what `fn` does, its writes to the KV cache included.

        With a bucket, later inputs have the example's shapes; with None, any shapes. The example
        is safe to run. `cache_dir` belongs to this function and bucket alone, and outlives the
        process: create it to keep artifacts there. A result need only last until the next call.

        What `fn` takes is between a worker and its compiler; `engine.sdk.TorchWorker` and
        `engine.sdk.ArrayWorker` say what they pass. `TorchWorker`'s holds the weights and the
        cache. `ArrayWorker`'s takes both as arguments and returns the cache, for a compiler that
        traces pure functions. A compiler that finds its artifact in `cache_dir` need not call `fn`.
        """

    @abstractmethod
    def fingerprint(self) -> str:
        """All that changes an artifact and that core cannot see: SDK release, chip and flags."""
