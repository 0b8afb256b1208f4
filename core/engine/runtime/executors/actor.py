"""A rank inside a Ray actor. Importing this loads no torch, so its variables can be set first."""

import os
import socket
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from engine.contract import CacheBudget
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.executors.messages import pack_answer, start_call
from engine.runtime.executors.network import LOOPBACK, interface_variables
from engine.runtime.executors.rank import Job, Rank
from engine.runtime.executors.thread import RankThread
from engine.runtime.logs import log_to_stderr


class RankActor:
    def __init__(self) -> None:
        log_to_stderr()
        self._cleanup = ExitStack()
        self._rank = RankThread(_PlacedRank())
        self._cleanup.callback(self._rank.close)

    def address(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    def prepare(self, variables: Mapping[str, str], backend: str, one_host: bool) -> None:
        if one_host:
            os.environ.update(interface_variables(backend, LOOPBACK))
        else:
            # Left alone, gloo goes by the host's name, which often resolves to loopback.
            for name, interface in interface_variables(backend, self.address()).items():
                os.environ.setdefault(name, interface)
        os.environ.update(variables)

    def rendezvous(self, one_host: bool) -> str:
        if one_host:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="engine-"))
            return f"file://{folder}/ranks"
        with socket.create_server((self.address(), 0)) as free:
            return "tcp://{}:{}".format(*free.getsockname())

    def call(self, message: bytes) -> bytes:
        """Pickled by hand: Ray's own arrays are read-only, and its errors wrap ours."""
        return pack_answer(start_call(message, self._rank.call))

    def close(self) -> None:
        self._cleanup.close()


class _PlacedRank(Rank):
    def load(self, job: Job) -> CacheBudget:
        # Ray shows a rank its own device alone, and this may not be the host that planned the job.
        probe = select_platform(this_host(), job.platform, job.config.simulate).probe
        return super().load(replace(job, config=replace(job.config, probe=probe, device_index=0)))
