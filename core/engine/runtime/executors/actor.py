"""A rank inside a Ray actor. Importing this loads no torch, so its variables can be set first."""

import asyncio
import os
import socket
import tempfile
from collections.abc import Mapping, Set
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import psutil

from engine._errors import PlatformError
from engine.contract import CacheBudget, Probe
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.stored import stored_files
from engine.platforms.cores import allowed_cpus, core_shares
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.executors.messages import pack_reply, start_call
from engine.runtime.executors.network import LOOPBACK, interface_variables
from engine.runtime.executors.rank import Job, Rank
from engine.runtime.executors.thread import RankThread
from engine.runtime.logs import log_to_stderr


class RankActor:
    """It is async, so that a step can start while the one before is still on the device."""

    def __init__(self, resource: str | None) -> None:
        log_to_stderr()
        self._cleanup = ExitStack()
        self._grant = _Grant(resource) if resource else None
        self._rank = RankThread(_RayRank(self._grant))
        self._cleanup.callback(self._rank.close)
        self._started = 0
        self._order = asyncio.Condition()

    def address(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    def prepare(
        self, variables: Mapping[str, str], visibility: Set[str], backend: str, one_host: bool
    ) -> None:
        """Of the `variables`, those in `visibility` choose devices, which here is Ray's job."""
        if one_host:
            os.environ.update(interface_variables(backend, LOOPBACK))
        else:
            # Left alone, gloo goes by the host's name, which often resolves to loopback.
            for name, interface in interface_variables(backend, self.address()).items():
                os.environ.setdefault(name, interface)
        for name, value in variables.items():
            if self._grant and name == self._grant.variable:
                os.environ[name] = self._grant.device
            elif name not in visibility:
                os.environ[name] = value

    def pin_to_cores(self, number: int, count: int) -> None:
        """As one of `count` ranks on this host. Ray counts CPUs, but confines nobody to them."""
        share = core_shares(count, allowed_cpus())[number]
        os.environ["OMP_NUM_THREADS"] = str(share.threads(1))
        for thread in psutil.Process().threads() if hasattr(os, "sched_setaffinity") else ():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, share.cpus)

    def rendezvous(self, one_host: bool) -> str:
        if one_host:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="engine-"))
            return f"file://{folder}/ranks"
        with socket.create_server((self.address(), 0)) as free:
            return "tcp://{}:{}".format(*free.getsockname())

    async def call(self, number: int, message: bytes) -> bytes:
        """Pickled by hand: Ray's own arrays are read-only, and its errors wrap ours."""
        async with self._order:  # Ray starts the calls of an async actor in any order.
            await self._order.wait_for(lambda: self._started == number)
            future = start_call(message, self._rank.call)
            self._started += 1
            self._order.notify_all()
        return await asyncio.to_thread(pack_reply, future)

    def close(self) -> None:
        self._cleanup.close()


class _Grant:
    """The device that Ray has given this actor.

    Ray hides the others, unless a RAY_EXPERIMENTAL_NOSET_* variable tells it not to.
    """

    def __init__(self, resource: str) -> None:
        import ray
        from ray._private.accelerators import get_accelerator_manager_for_resource

        # There is none for a resource that Ray only counts.
        self._manager: Any = get_accelerator_manager_for_resource(resource)
        self.variable = self._manager and self._manager.get_visible_accelerator_ids_env_var()
        self.device = "".join(ray.get_runtime_context().get_accelerator_ids().get(resource, ()))

    def device_index(self, probe: Probe) -> int:
        if len(probe.devices) == 1:
            return 0
        visible = self._manager and self._manager.get_current_process_visible_accelerator_ids()
        # Without the variable, Ray numbers the devices as the host does.
        names = visible or [str(device.index) for device in probe.devices]
        if self.device not in names or len(names) != len(probe.devices):
            raise PlatformError(
                f"This rank can use {len(probe.devices)} devices, and Ray's grant "
                f"({self.device or 'no number'}) does not tell which is its own. For `ray start`, "
                f"list only usable ones in {self.variable or 'the visibility variable'}."
            )
        return names.index(self.device)


class _RayRank(Rank):
    def __init__(self, grant: _Grant | None) -> None:
        super().__init__()
        self._grant = grant

    def download(self, weights: Repository) -> None:
        stored_files(weights)

    def load(self, job: Job) -> CacheBudget:
        # This may not be the host that planned the job.
        probe = select_platform(this_host(), job.platform, job.config.simulate).probe
        index = self._grant.device_index(probe) if self._grant else 0
        config = replace(job.config, probe=probe, device_index=index)
        return super().load(replace(job, config=config))
