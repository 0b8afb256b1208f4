"""Starts the ranks where the settings want them."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import Capabilities, WorkerConfig
from engine.platforms.selection import Selection
from engine.runtime.executors.executor import Executor
from engine.runtime.executors.network import LOOPBACK, interface_variables
from engine.runtime.executors.process import RankProcess
from engine.runtime.executors.rank import Job
from engine.runtime.executors.thread import RankThread


class Launcher:
    """All that it starts belongs to `cleanup`, until an executor has taken over."""

    def __init__(self, settings: Settings, selection: Selection, cleanup: ExitStack) -> None:
        self._ranks = settings.tensor_parallel_size
        self._backend = settings.distributed_executor_backend or ("mp" if self._ranks > 1 else None)
        self._on_host = not selection.platform.accelerator or settings.simulate
        self._cleanup = cleanup
        check_backend(settings)
        # A worker's imports can overlap with ours if its variables are known by now. An
        # accelerator's depend on the model.
        self._early: list[RankProcess] = []
        if self._backend == "mp" and not selection.platform.accelerator and self._ranks <= _cores():
            self._early = [self._process(self._environment("gloo")) for _ in range(self._ranks)]

    def import_torch(self) -> None:
        """Have the workers that were started early import it while this process does."""
        for process in self._early:
            process.call("import_torch")

    def launch(self, job: Job) -> tuple[Executor, list[Job]]:
        """The executor, and `job` as each of its ranks must get it."""
        config, shared = job.config, self._cleanup.enter_context(ExitStack())
        environments = config.capabilities.environments
        if self._backend == "ray":
            from engine.runtime.executors.cluster import ray_ranks

            actors, jobs = ray_ranks(job, shared)
            return Executor(actors, shared), jobs
        if self._backend != "mp" and not environments:
            self._cleanup.callback((thread := RankThread()).close)
            return Executor([thread]), [job]
        if self._ranks > 1:
            folder = shared.enter_context(tempfile.TemporaryDirectory(prefix="engine-"))
            config = replace(config, rendezvous=f"file://{Path(folder) / 'ranks'}")
        devices = len(config.probe.devices)
        jobs = [
            replace(job, config=replace(config, rank=rank, device_index=rank % devices))
            for rank in range(self._ranks)
        ]
        return Executor(self._processes(config), shared), jobs

    def _processes(self, config: WorkerConfig) -> list[RankProcess]:
        backend = config.capabilities.collective_backend
        own = config.capabilities.environments or ({},) * self._ranks
        if self._early and backend == "gloo" and not any(own):
            return self._early
        for process in self._early:
            process.close()
        return [self._process({**self._environment(backend), **variables}) for variables in own]

    def _process(self, environment: Mapping[str, str]) -> RankProcess:
        process = RankProcess(environment)
        self._cleanup.callback(process.close)
        return process

    def _environment(self, backend: str) -> dict[str, str]:
        if self._ranks == 1:
            return {}
        variables = interface_variables(backend, LOOPBACK)
        if self._on_host and "OMP_NUM_THREADS" not in os.environ:
            variables["OMP_NUM_THREADS"] = str(max(1, _cores() // self._ranks))
        return variables


def check_backend(settings: Settings, capabilities: Capabilities | None = None) -> None:
    if settings.distributed_executor_backend != "uni":
        return
    if settings.tensor_parallel_size > 1:
        cause = "--tensor-parallel-size needs a process for each rank"
    elif capabilities and capabilities.environments:
        cause = (
            "This platform sets up its worker's environment, so the worker needs its own process"
        )
    else:
        return
    raise ConfigError(f"{cause}. Use --distributed-executor-backend mp.")


def _cores() -> int:
    import psutil

    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else physical
    return min(physical, allowed)
