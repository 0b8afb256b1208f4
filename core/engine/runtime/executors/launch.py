"""Starts the ranks where the settings want them."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import Capabilities, Host, PlatformInterface, WorkerConfig
from engine.models.checkpoints.stored import stored_files
from engine.platforms.cores import allowed_cpus, core_shares
from engine.platforms.selection import Selection
from engine.runtime.executors.devices import (
    check_separate_devices,
    rank_configs,
    visibility_variables,
)
from engine.runtime.executors.network import LOOPBACK, interface_variables
from engine.runtime.executors.process import RankProcess
from engine.runtime.executors.rank import Job
from engine.runtime.executors.replica import PlacedRank, Replica
from engine.runtime.executors.thread import RankThread


class Launcher:
    """All that it starts belongs to `cleanup`, until executors have taken over."""

    def __init__(self, settings: Settings, selection: Selection, cleanup: ExitStack) -> None:
        self._ranks, self._replicas = settings.tensor_parallel_size, settings.data_parallel_size
        workers = self._ranks * self._replicas
        self._backend = settings.distributed_executor_backend or ("mp" if workers > 1 else None)
        self._on_host = not selection.platform.accelerator or settings.simulate
        self._cleanup = cleanup
        self.shared = cleanup.enter_context(ExitStack())
        """What the ranks share. It is to be closed after all of them."""
        check_backend(settings)
        # A worker's imports can overlap with ours if its variables are known by now. An
        # accelerator's depend on the model.
        self._early: list[list[RankProcess]] = []
        is_known = self._backend == "mp" and not selection.platform.accelerator
        if is_known and workers <= core_shares(1, allowed_cpus())[0].cores:
            self._early = [
                [self._process(replica, "gloo", {}) for _ in range(self._ranks)]
                for replica in range(self._replicas)
            ]

    def import_torch(self) -> None:
        """Have the workers that were started early import it while this process does."""
        for processes in self._early:
            for process in processes:
                process.call("import_torch")

    def launch(self, job: Job, platform: PlatformInterface, host: Host) -> list[Replica]:
        if self._backend == "ray":
            from engine.runtime.executors.cluster import ray_replicas

            visibility = visibility_variables(platform, job.config, host)
            return ray_replicas(job, self._replicas, visibility, self.shared)
        if self._replicas > 1:
            check_separate_devices(platform, job.config, host)
        if self._backend != "mp" and not job.config.capabilities.environments:
            self._cleanup.callback((thread := RankThread()).close)
            return [[PlacedRank(thread, job)]]
        replicas = [self._replica(number, job, platform) for number in range(self._replicas)]
        if job.weights and self._ranks * self._replicas > 1:
            stored_files(job.weights)  # One download for all.
        return replicas

    def _replica(self, number: int, job: Job, platform: PlatformInterface) -> Replica:
        config = job.config
        if self._ranks > 1:
            folder = self.shared.enter_context(tempfile.TemporaryDirectory(prefix="engine-"))
            config = replace(config, rendezvous=f"file://{Path(folder) / 'ranks'}")
        configs = rank_configs(platform, config, number)
        pairs = zip(self._processes(number, configs[0]), configs, strict=True)
        return [PlacedRank(process, replace(job, config=own)) for process, own in pairs]

    def _processes(self, replica: int, config: WorkerConfig) -> list[RankProcess]:
        backend = config.capabilities.collective_backend
        own = config.capabilities.environments or ({},) * self._ranks
        early = self._early[replica] if self._early else []
        if early and backend == "gloo" and not any(own):
            return early
        for process in early:
            process.close()
        return [self._process(replica, backend, variables) for variables in own]

    def _process(self, replica: int, backend: str, own: Mapping[str, str]) -> RankProcess:
        has_peers, has_replicas = self._ranks > 1, self._replicas > 1
        variables, cpus = interface_variables(backend, LOOPBACK) if has_peers else {}, None
        if self._on_host and (has_replicas or (has_peers and "OMP_NUM_THREADS" not in os.environ)):
            share = core_shares(self._replicas, allowed_cpus())[replica]
            variables["OMP_NUM_THREADS"] = str(share.threads(self._ranks))
            # Some runtimes, such as OpenVINO's, count only the CPUs that they may run on.
            cpus = share.cpus if has_replicas else None
        name = f"The worker process of replica {replica}" if has_replicas else "The worker process"
        process = RankProcess({**variables, **own}, name, cpus)
        self._cleanup.callback(process.close)
        return process


def check_backend(settings: Settings, capabilities: Capabilities | None = None) -> None:
    if settings.distributed_executor_backend != "uni":
        return
    if settings.tensor_parallel_size > 1:
        cause = "--tensor-parallel-size needs a process for each rank"
    elif settings.data_parallel_size > 1:
        cause = "--data-parallel-size needs a process for each replica"
    elif capabilities and capabilities.environments:
        cause = (
            "This platform sets up its worker's environment, so the worker needs its own process"
        )
    else:
        return
    raise ConfigError(f"{cause}. Use --distributed-executor-backend mp.")
