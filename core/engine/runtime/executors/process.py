"""A rank in a child process, as its parent sees it."""

import socket
import subprocess
import threading
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from engine._errors import EngineDeadError
from engine.platforms.cores import running_on
from engine.runtime.child_process import describe_exit, start_module
from engine.runtime.executors.messages import deliver_reply, pack_call

_EXIT_SECONDS = 5
_BUSY_SECONDS = 0.5


class RankProcess:
    def __init__(
        self,
        environment: Mapping[str, str],
        name: str = "The worker process",
        cpus: Collection[int] | None = None,
    ) -> None:
        self._name = name
        ours, theirs = socket.socketpair()
        with theirs, running_on(cpus):
            self._process = start_module(f"{__package__}.child", [theirs], environment)
        self._connection = Connection(ours.detach())
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._pending: deque[Future[Any]] = deque()
        self._has_replied = False
        self._lock = threading.Lock()
        self._death: EngineDeadError | None = None
        self._threads = [
            threading.Thread(target=target, name="engine-rank-link", daemon=True)
            for target in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message = pack_call(method, arguments)
        future: Future[Any] = Future()
        with self._lock:
            self.check_alive()
            self._pending.append(future)
        self._outbox.put(message)
        return future

    def check_alive(self) -> None:
        if self._death is not None:
            raise self._death

    def close(self) -> None:
        self._outbox.put(b"")  # The child ends on an empty message.
        with suppress(subprocess.TimeoutExpired):
            # One that is still at work may be hung, or waiting for a rank that has died.
            idle = self._has_replied and not self._pending
            self._process.wait(_EXIT_SECONDS if idle else _BUSY_SECONDS)
        self._process.kill()
        self._process.wait()
        for thread in self._threads:
            thread.join(_EXIT_SECONDS)
        self._connection.close()

    def _send(self) -> None:
        # On its own thread, so that a child that has stopped reading blocks nobody.
        with suppress(OSError):
            while message := self._outbox.get():
                self._connection.send_bytes(message)
            self._connection.send_bytes(b"")

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                reply = self._connection.recv_bytes()
                self._has_replied = True
                deliver_reply(self._pending.popleft(), reply)
        status = self._process.wait()
        cause = describe_exit(status)
        with self._lock:
            self._death = EngineDeadError(
                f"{self._name} {cause}. Signal 9 usually means that memory ran out: "
                "`engine doctor MODEL` with the same flags shows what fits."
                if status == -9
                else f"{self._name} {cause}. Its own messages are above in the log."
            )
        while self._pending:
            self._pending.popleft().set_exception(self._death)
