"""Ranks as actors on the user's Ray cluster. The engine joins a cluster, and never starts one."""

import itertools
import logging
import os
import signal
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from engine._errors import ConfigError, EngineDeadError
from engine.contract import WorkerConfig
from engine.runtime.executors.actor import RankActor
from engine.runtime.executors.devices import parallel_flags
from engine.runtime.executors.executor import Pending
from engine.runtime.executors.messages import deliver_reply, pack_call
from engine.runtime.executors.rank import Job
from engine.runtime.executors.replica import PlacedRank, Replica

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ConfigError(
        "--distributed-executor-backend ray needs Ray on every host: pip install ray"
    ) from error
except RuntimeError as error:  # It checks the devices' visibility variables as it is imported.
    raise ConfigError(
        f"Ray refuses this environment: {error}. Change that for `ray start` and for the engine."
    ) from error

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 60
_CLOSE_SECONDS = 2
_WATCH_SECONDS = 1


def ray_replicas(job: Job, count: int, visibility: set[str], cleanup: ExitStack) -> list[Replica]:
    """A rank for each device. `cleanup` gives all of it back to the cluster."""
    _join(cleanup)
    config = job.config
    groups = _start_actors(config, count, cleanup)
    try:
        hosts = [ray.get([actor.address.remote() for actor in actors]) for actors in groups]
        configs = [
            _prepare(config, visibility, *group) for group in zip(groups, hosts, strict=True)
        ]
        if count > 1 and not config.capabilities.ray_resource:
            _divide_cores([*itertools.chain(*groups)], [*itertools.chain(*hosts)])
    except ray.exceptions.RayError as error:
        raise EngineDeadError(
            f"A worker did not start on the Ray cluster. Install the same engine and plugin on "
            f"every host. Ray says: {error}"
        ) from error
    replicas: list[Replica] = []
    for number, actors in enumerate(groups):
        whose, ranks = f" of replica {number}" if count > 1 else "", []
        logger.info("Ranks%s on Ray: %s.", whose, ", ".join(hosts[number]))
        for rank, (actor, host) in enumerate(zip(actors, hosts[number], strict=True)):
            handle = RayRank(actor, f"Rank {rank}{whose} on {host}")
            cleanup.callback(handle.close)
            own = replace(job, config=replace(configs[number], rank=rank))
            ranks.append(PlacedRank(handle, own, host))
        replicas.append(ranks)
    if job.weights:
        # Once for each host, and before any rank waits for another, which has a time limit.
        by_host = {rank.host: rank.handle for ranks in replicas for rank in ranks}
        Pending([handle.call("download", job.weights) for handle in by_host.values()]).results()
    return replicas


def _start_actors(config: WorkerConfig, replicas: int, cleanup: ExitStack) -> list[list[Any]]:
    device, ranks = config.capabilities.ray_resource, config.world_size
    resource = device or "CPU"
    _check_size(resource, ranks, replicas)
    amount = _cpus_for_each(ranks * replicas) if replicas > 1 and not device else 1
    needs = {"num_cpus": 0, "resources": {resource: amount}}
    if resource in ("CPU", "GPU"):  # Ray takes these two by keywords of their own.
        needs = {"num_cpus": 0, f"num_{resource.lower()}s": amount}
    remote = ray.remote(RankActor)
    return [
        [
            remote.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index), **needs
            ).remote(device)
            for index in range(ranks)
        ]
        for group in [_reserve(resource, amount, ranks, cleanup) for _ in range(replicas)]
    ]


def _prepare(
    config: WorkerConfig, visibility: set[str], actors: list[Any], hosts: list[str]
) -> WorkerConfig:
    """Sets the variables of one replica's ranks. Returns `config` with their rendezvous."""
    capabilities, one_host = config.capabilities, len(set(hosts)) == 1
    environments = capabilities.environments or ({},) * len(actors)
    for actor, variables in zip(actors, environments, strict=True):
        backend = capabilities.collective_backend
        ray.get(actor.prepare.remote(dict(variables), visibility, backend, one_host))
    if len(actors) == 1:
        return config
    return replace(config, rendezvous=ray.get(actors[0].rendezvous.remote(one_host)))


def _divide_cores(actors: list[Any], hosts: list[str]) -> None:
    for index, (actor, host) in enumerate(zip(actors, hosts, strict=True)):
        ray.get(actor.pin_to_cores.remote(hosts[:index].count(host), hosts.count(host)))


class RayRank:
    def __init__(self, actor: Any, name: str) -> None:
        self._actor, self._name = actor, name
        self._death: EngineDeadError | None = None
        self._closed = threading.Event()
        self._pending: set[Future[Any]] = set()
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._watcher = threading.Thread(target=self._watch, name="engine-rank-watch", daemon=True)
        self._watcher.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message = pack_call(method, arguments)
        future: Future[Any] = Future()
        with self._lock:
            self.check_alive()
            self._pending.add(future)
            reply = self._actor.call.remote(next(self._numbers), message).future()
        reply.add_done_callback(lambda done: self._on_reply(future, done))
        return future

    def check_alive(self) -> None:
        if self._death is not None:
            raise self._death

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._watcher.join()
        self._die("is closed.")
        if ray.is_initialized():  # Not so if Ray's own exit handler has come first.
            ray.wait([self._actor.close.remote()], timeout=_CLOSE_SECONDS)
            ray.kill(self._actor)

    def _on_reply(self, future: Future[Any], reply: Future[bytes]) -> None:
        if (lost := reply.exception()) is not None:
            self._on_lost(lost)
            return
        with self._lock:
            if future in self._pending:
                self._pending.remove(future)
                deliver_reply(future, reply.result())

    def _watch(self) -> None:
        """Ray tells of a death only to a caller, so an idle rank is called now and then."""
        ping: Future[Any] | None = None
        while self._death is None and not self._closed.wait(_WATCH_SECONDS):
            if ping and ping.done() and (lost := ping.exception()) is not None:
                self._on_lost(lost)
            elif (ping is None or ping.done()) and ray.is_initialized():
                ping = self._actor.address.remote().future()

    def _on_lost(self, cause: BaseException) -> None:
        detail = str(cause).strip().splitlines()[-1].strip()[:300]
        self._die(f"has died or cannot be reached. Check that host. Ray says: {detail}")

    def _die(self, what: str) -> None:
        with self._lock:
            self._death = self._death or EngineDeadError(f"{self._name} {what}")
            while self._pending:
                self._pending.pop().set_exception(self._death)


def _join(cleanup: ExitStack) -> None:
    if ray.is_initialized():
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if os.environ.get("RAY_ADDRESS") == "local":
            raise ConnectionError("RAY_ADDRESS=local asks for a new cluster")
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(
            "Cannot join a Ray cluster. Start one with `ray start --head`, or set "
            f"RAY_ADDRESS to the head of yours. ({str(error).splitlines()[0][:200]})"
        ) from error
    cleanup.callback(ray.shutdown)
    with suppress(ValueError, TypeError):  # Ray takes the signal only on the main thread.
        signal.signal(signal.SIGTERM, on_sigterm)


def _check_size(resource: str, ranks: int, replicas: int) -> None:
    if (total := int(ray.cluster_resources().get(resource, 0))) < ranks * replicas:
        raise ConfigError(
            f"{parallel_flags(ranks, replicas)} needs {ranks * replicas} of the resource "
            f"{resource}, and the Ray cluster has {total}. Add hosts, or lower it."
        )


def _cpus_for_each(ranks: int) -> int:
    """An equal share of the free ones, as large as the hosts can hold. That spreads the ranks."""
    hosts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    shares = range(int(ray.available_resources().get("CPU", 0)) // ranks, 1, -1)
    return next((share for share in shares if sum(cpus // share for cpus in hosts) >= ranks), 1)


def _reserve(resource: str, amount: int, ranks: int, cleanup: ExitStack) -> Any:
    """For one replica, on as few hosts as will do."""
    group = ray.util.placement_group([{resource: amount}] * ranks, strategy="PACK")
    cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(_PLACEMENT_SECONDS):
        raise ConfigError(
            f"The Ray cluster did not have {amount * ranks} of the resource {resource} free within "
            f"{_PLACEMENT_SECONDS} s. See what holds them with `ray status`."
        )
    return group
