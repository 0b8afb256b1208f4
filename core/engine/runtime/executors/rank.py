"""One worker and its model, in the process that runs them."""

from concurrent.futures import Future
from dataclasses import dataclass

from engine.contract import (
    Batch,
    CacheBudget,
    CachePlan,
    Sampling,
    StepResult,
    Worker,
    WorkerConfig,
)
from engine.models.family import Definition
from engine.models.repository import Repository
from engine.models.source import model_source
from engine.platforms.discovery import plugin_named


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a rank needs to start. It is plain data, since it may go to another process."""

    platform: str
    config: WorkerConfig
    definition: Definition
    weights: Repository | None


class Rank:
    _worker: Worker | None = None

    def load(self, job: Job) -> CacheBudget:
        self._worker = plugin_named(job.platform).load().create_worker(job.config)
        source = model_source(job.definition, job.weights, job.config.max_model_len)
        return self._worker.load(source)

    def allocate(self, plan: CachePlan) -> None:
        assert self._worker is not None
        self._worker.allocate(plan)

    def step(self, batch: Batch, sampling: Sampling) -> Future[StepResult]:
        assert self._worker is not None
        self._worker.forward(batch)
        return self._worker.sample(sampling)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None
