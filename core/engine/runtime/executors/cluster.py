"""Ranks as actors on the user's Ray cluster. The engine joins a cluster, and never starts one."""

import logging
import os
import signal
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from engine._errors import ConfigError, EngineDeadError
from engine.runtime.executors.actor import RankActor
from engine.runtime.executors.messages import pack_call, settle
from engine.runtime.executors.rank import Job

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ConfigError(
        "--distributed-executor-backend ray needs Ray on every host: pip install ray"
    ) from error

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 60
_CLOSE_SECONDS = 2
_WATCH_SECONDS = 1


def ray_ranks(job: Job, cleanup: ExitStack) -> tuple[list["RayRank"], list[Job]]:
    """A rank for each device, and its job. `cleanup` gives all of it back to the cluster."""
    config, capabilities = job.config, job.config.capabilities
    _join(cleanup)
    resource = capabilities.ray_resource or "CPU"
    group = _reserve(resource, config.world_size, cleanup)
    needs = {"num_cpus": 0, "resources": {resource: 1}}
    if resource in ("CPU", "GPU"):  # Ray takes these two by keywords of their own.
        needs = {"num_cpus": 0, f"num_{resource.lower()}s": 1}
    remote = ray.remote(RankActor)
    actors = [
        remote.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index), **needs
        ).remote()
        for index in range(config.world_size)
    ]
    try:
        hosts = ray.get([actor.address.remote() for actor in actors])
        one_host = len(set(hosts)) == 1
        environments = capabilities.environments or ({},) * len(actors)
        for actor, variables in zip(actors, environments, strict=True):
            # Which device a rank may see is for Ray to say.
            kept = {name: value for name, value in variables.items() if "_VISIBLE_" not in name}
            ray.get(actor.prepare.remote(kept, capabilities.collective_backend, one_host))
        if len(actors) > 1:
            config = replace(config, rendezvous=ray.get(actors[0].rendezvous.remote(one_host)))
    except ray.exceptions.RayError as error:
        raise EngineDeadError(
            f"A worker did not start on the Ray cluster. Install the same engine and plugin on "
            f"every host. Ray says: {error}"
        ) from error
    logger.info("Ranks on Ray: %s.", ", ".join(hosts))
    ranks = [RayRank(actor, f"Rank {n} on {hosts[n]}") for n, actor in enumerate(actors)]
    for rank in ranks:
        cleanup.callback(rank.close)
    return ranks, [replace(job, config=replace(config, rank=n)) for n in range(len(ranks))]


class RayRank:
    def __init__(self, actor: Any, name: str) -> None:
        self._actor, self._name = actor, name
        self._death: EngineDeadError | None = None
        self._closed = threading.Event()
        self._unanswered: set[Future[Any]] = set()
        self._lock = threading.RLock()
        self._watcher = threading.Thread(target=self._watch, name="engine-rank-watch", daemon=True)
        self._watcher.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message = pack_call(method, arguments)
        future: Future[Any] = Future()
        with self._lock:
            self.check_alive()
            self._unanswered.add(future)
            answer = self._actor.call.remote(message).future()
        answer.add_done_callback(lambda done: self._settle(future, done))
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

    def _settle(self, future: Future[Any], answer: Future[bytes]) -> None:
        if (lost := answer.exception()) is not None:
            self._lose(lost)
            return
        with self._lock:
            if future in self._unanswered:
                self._unanswered.remove(future)
                settle(future, answer.result())

    def _watch(self) -> None:
        """Ray tells of a death only to a caller, so an idle rank is called now and then."""
        ping: Future[Any] | None = None
        while self._death is None and not self._closed.wait(_WATCH_SECONDS):
            if ping and ping.done() and (lost := ping.exception()) is not None:
                self._lose(lost)
            elif (ping is None or ping.done()) and ray.is_initialized():
                ping = self._actor.address.remote().future()

    def _lose(self, cause: BaseException) -> None:
        detail = str(cause).strip().splitlines()[-1].strip()[:300]
        self._die(f"has died or cannot be reached. Check that host. Ray says: {detail}")

    def _die(self, what: str) -> None:
        with self._lock:
            self._death = self._death or EngineDeadError(f"{self._name} {what}")
            while self._unanswered:
                self._unanswered.pop().set_exception(self._death)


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


def _reserve(resource: str, count: int, cleanup: ExitStack) -> Any:
    if (total := int(ray.cluster_resources().get(resource, 0))) < count:
        raise ConfigError(
            f"--tensor-parallel-size {count} needs {count} of the resource {resource}, and the "
            f"Ray cluster has {total}. Add hosts, or lower it."
        )
    group = ray.util.placement_group([{resource: 1}] * count, strategy="PACK")
    cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(_PLACEMENT_SECONDS):
        raise ConfigError(
            f"The Ray cluster did not have {count} of the resource {resource} free within "
            f"{_PLACEMENT_SECONDS} s. See what holds them with `ray status`."
        )
    return group
