"""A worker for any type of tensor. It loads no torch."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from engine.contract import (
    AttentionBackend,
    Batch,
    Bucket,
    CacheBudget,
    CachePlan,
    Compiler,
    EngineError,
    LoraMatrices,
    ModelSource,
    Ops,
    Sampling,
    StepResult,
    SupportsLora,
    Worker,
    WorkerConfig,
)
from engine.sdk._batches import padded, smallest_bucket, token_embeddings
from engine.sdk._compile_cache import compile_cache_dir
from engine.sdk._host_memory import host_cache_bytes
from engine.sdk._model_step import Recurrence, inputs_after_token_ids, with_cache
from engine.sdk._numpy_sampler import NumpySampler
from engine.sdk._startup import allocate_caches, cache_budget, warm_up_batches
from engine.sdk._weight_arguments import FunctionalModel, build_with_weights

Tensor = TypeVar("Tensor")


class ArrayWorker(Worker, Generic[Tensor]):
    """Composes ops, an attention backend and a compiler, and samples on the host. Since 1.1.

    The compiler gets `fn(weights, caches, inputs) -> (logits, caches)`, once for each bucket,
    largest first, and once for None unless shapes are static. `fn` holds no tensor, so tracing it
    puts none into an executable.

    - `weights` is a list of all that the ops returned at load. It is the same in every call.
    - `caches` is a list of what `allocate` returned for each layer. Each call gets the one that the
      call before returned, so the compiled function may donate it. `compile` itself must not: the
      example's is the real one.
    - `inputs` is a tuple in which uploaded vectors and the results of `plan` are nested.

    Where arrays are immutable, a layer's cache is a list or a dict of them, and `attend` writes in
    place by replacing its items.

    It supports `Feature.OVERLAP`, rope positions, pooling and input embeddings, and cache groups,
    sinks and bidirectional attention if the attention backend does. For LoRA the ops also need
    `load_lora`, which writes to their targets in the same way; those are among `weights`.
    Recurrent layers need a `recurrence` with the methods of `TorchRecurrence`:
    `slot_bytes`, `allocate`, `plan`, and one for each layer whose feature is declared. Its slots
    follow the attention layers in `caches`. It cannot have `Feature.TORCH_MODULES`.

    The uploads, `download` and `cache_bytes` suit arrays in the host's memory. A plugin overrides
    those that differ on its device, and extends `load` and `close` to take and release it.
    """

    def __init__(
        self,
        config: WorkerConfig,
        ops: Ops[Tensor],
        attention: AttentionBackend[Tensor, Any, Any],
        compiler: Compiler,
        *,
        recurrence: Recurrence | None = None,
    ) -> None:
        if config.model.states and recurrence is None:
            raise EngineError(
                f"{config.model.architecture} has recurrent layers, and the plugin declares their "
                "features, but it gave ArrayWorker no `recurrence`. It must pass one, or not "
                "declare them."
            )
        self.config = config
        self.__ops = ops
        self.__attention = attention
        self.__compiler = compiler
        self.__recurrence = cast(Recurrence, recurrence)  # Used only for a model with states.
        self.__sampler = NumpySampler()
        self.__loaded: tuple[ModelSource, FunctionalModel] | None = None
        self.__weights: list[Any] = []
        self.__caches: list[Any] = []
        self.__steps: dict[Bucket | None, Callable[..., tuple[Tensor, list[Any]]]] = {}
        self.__logits: Tensor | None = None
        self.__rows = 0

    def upload(self, array: NDArray[np.int32]) -> Tensor:
        """A vector of the batch, as the compiled function takes it. This one leaves it as it is."""
        return cast(Tensor, array)

    def upload_embeddings(self, array: NDArray[np.float32]) -> Tensor:
        """`ModelInputs.input_embeddings`, in the activations' precision. This one keeps float32."""
        return cast(Tensor, array)

    def download(self, logits: Tensor) -> NDArray[np.float32]:
        """The logits on the host, once computed. They need only last until the next step."""
        return np.asarray(logits, np.float32)

    def cache_bytes(self, block_bytes: int) -> int:
        """The memory left for the KV cache, after the weights and a step's activations.

        `block_bytes` is as in `TorchDevice.cache_bytes`.
        """
        return host_cache_bytes(self.config, block_bytes)

    def load(self, model: ModelSource) -> CacheBudget:
        forward, self.__weights = build_with_weights(model, self.__ops)
        self.__loaded = model, forward
        return cache_budget(
            self.config, model.spec, self.__attention, self.__recurrence, self.cache_bytes
        )

    def allocate(self, plan: CachePlan) -> None:
        assert self.__loaded is not None, "load comes before allocate"
        model, forward = self.__loaded
        parts = model.spec, self.__attention, self.__recurrence
        self.__caches = allocate_caches(*parts, plan)

        def step(
            weights: Sequence[Any], caches: list[Any], inputs: tuple[Any, ...]
        ) -> tuple[Tensor, list[Any]]:
            return with_cache(partial(forward, weights), *parts, caches)(*inputs), caches

        for batch, bucket in warm_up_batches(self.config):
            inputs = self.__inputs(batch, bucket)
            folder = compile_cache_dir(
                self.config, model, self.__compiler, bucket=bucket, plan=plan
            )
            self.__steps[bucket] = self.__compiler.compile(
                step, (self.__weights, self.__caches, inputs), bucket, folder
            )
            # It waits for the step, and may itself compile for each shape.
            self.download(self.__run(inputs, bucket))

    def forward(self, batch: Batch) -> None:
        bucket = smallest_bucket(self.config.capabilities.buckets, batch)
        self.__logits = self.__run(self.__inputs(batch, bucket), bucket)
        self.__rows = len(batch.logit_rows)

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        assert self.__logits is not None, "forward comes before sample"
        # Padding is cut off on the host: on the device, each number of rows is a shape to compile.
        return self.__sampler.sample(self.download(self.__logits)[: self.__rows], sampling)

    def read_outputs(self) -> Future[NDArray[np.float32]]:
        """`SupportsPooling`"""
        assert self.__logits is not None, "forward comes before read_outputs"
        future: Future[NDArray[np.float32]] = Future()
        future.set_result(self.download(self.__logits)[: self.__rows].copy())
        return future

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        """`SupportsLora`"""
        cast(SupportsLora, self.__ops).load_lora(slot, adapter)

    def close(self) -> None:
        self.__loaded = self.__logits = None
        self.__weights, self.__caches, self.__steps = [], [], {}

    def __run(self, inputs: tuple[Any, ...], bucket: Bucket | None) -> Tensor:
        logits, self.__caches = self.__steps[bucket](self.__weights, self.__caches, inputs)
        return logits

    def __inputs(self, batch: Batch, bucket: Bucket | None) -> tuple[Any, ...]:
        token_ids = batch.token_ids
        if batch.carried_rows is not None:
            token_ids = self.__sampler.carry(token_ids, batch.carried_rows)
        parts = self.config.model, self.__attention, self.__recurrence
        return (
            self.upload(padded(token_ids, bucket.tokens if bucket else len(token_ids))),
            *inputs_after_token_ids(*parts, self.upload, self.__embeddings, batch, bucket),
        )

    def __embeddings(self, batch: Batch, tokens: int, width: int) -> Tensor:
        return self.upload_embeddings(token_embeddings(batch, tokens, width))
