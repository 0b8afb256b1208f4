"""One worker and its model, in the process that runs them."""

from concurrent.futures import Future
from dataclasses import dataclass
from importlib import import_module

from engine.contract import (
    Batch,
    CacheBudget,
    CachePlan,
    Sampling,
    StepResult,
    Worker,
    WorkerConfig,
)
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.memory import allocating
from engine.models.sharding import Shard
from engine.models.source import model_source
from engine.platforms.discovery import plugin_named
from engine.runtime.remedies import smaller_model

SMALLER_CACHE = "Give a lower --kv-cache-memory-bytes or --max-num-batched-tokens."


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a rank needs to start. It is plain data, since it may go to another process."""

    platform: str
    config: WorkerConfig
    definition: Definition
    weights: Repository | None


class Rank:
    _worker: Worker | None = None
    _has_peers = False

    def import_torch(self) -> None:
        import_module("torch")

    def load(self, job: Job) -> CacheBudget:
        config = job.config
        self._has_peers = config.world_size > 1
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

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None
        if self._has_peers:
            from torch import distributed

            if distributed.is_initialized():
                distributed.destroy_process_group()
