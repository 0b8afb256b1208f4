"""One worker and its model, in the process that runs them."""

from concurrent.futures import Future
from dataclasses import dataclass
from importlib import import_module
from typing import cast

from engine.contract import (
    Batch,
    CacheBudget,
    CachePlan,
    Feature,
    Sampling,
    StepResult,
    SupportsLora,
    SupportsPooling,
    Worker,
    WorkerConfig,
)
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter
from engine.models.lora.base_model import holder_of
from engine.models.lora.loader import AdapterLoader
from engine.models.memory import allocating
from engine.models.pooling.pool import load_pool
from engine.models.pooling.pooler import Vectors
from engine.models.sharding import Shard
from engine.models.source import model_source
from engine.platforms.discovery import plugin_named
from engine.runtime.memory.advice import smaller_model

SMALLER_CACHE = "Give a lower --kv-cache-memory-bytes or --max-num-batched-tokens."


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a rank needs to start. It is plain data, since it may go to another process."""

    platform: str
    config: WorkerConfig
    definition: Definition
    weights: Repository | None
    max_cpu_loras: int = 1


class Rank:
    _worker: Worker | None = None
    _has_peers = False

    def import_torch(self) -> None:
        import_module("torch")

    def load(self, job: Job) -> CacheBudget:
        config = job.config
        self._config, self._has_peers = config, config.world_size > 1
        if job.definition.pooler and not config.rank:
            files = job.weights and holder_of(job.weights, job.definition.adapter, "modules.json")
            self._pool = load_pool(job.definition.pooler, files)
        if config.model.lora:
            self._adapters = AdapterLoader(job.definition, config, job.max_cpu_loras)
        self._worker = plugin_named(job.platform).load().create_worker(config)
        shard = Shard(config.rank, config.world_size)
        source = model_source(job.definition, job.weights, config.max_model_len, shard, config)
        remedy = f"{smaller_model(config)} A lower --max-num-batched-tokens leaves more too."
        with allocating("the model", remedy):
            return self._worker.load(source)

    def allocate(self, plan: CachePlan) -> None:
        assert self._worker is not None
        with allocating("the KV cache and warm-up", SMALLER_CACHE):
            self._worker.allocate(plan)

    def step(self, batch: Batch, sampling: Sampling) -> Future[StepResult]:
        self.forward(batch)
        return self.sample(sampling)

    def forward(self, batch: Batch) -> None:
        assert self._worker is not None
        self._worker.forward(batch)

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        assert self._worker is not None
        return self._worker.sample(sampling)

    def pool(self, batch: Batch) -> Future[Vectors | None]:
        """Done on the rank, so that it sends back a vector for each input, not for each token."""
        self.forward(batch)
        outputs = cast(SupportsPooling, self._worker).read_outputs()
        pooled: Future[Vectors | None] = Future()

        def finish(_: object) -> None:
            try:
                rows = outputs.result()
                pooled.set_result(None if self._config.rank else self._pool(rows, batch))
            except Exception as error:
                pooled.set_exception(error)

        if Feature.OVERLAP in self._config.capabilities.features:
            outputs.add_done_callback(finish)
        else:  # The next step may be queued already, and must not begin before this has ended.
            finish(outputs)
        return pooled

    def load_lora(self, slot: int, adapter: Adapter) -> None:
        cast(SupportsLora, self._worker).load_lora(slot, self._adapters.matrices(adapter))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None
        if self._has_peers:
            from torch import distributed

            if distributed.is_initialized():
                distributed.destroy_process_group()
