"""Keeps connections that send nothing from using up the process's file descriptors."""

import asyncio
import resource
import socket
from collections import OrderedDict
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from engine.server.listening import BACKLOG
from engine.server.settings import ServerSettings

# Connections are accepted this many at a time, and counted a few turns of the event loop later.
_ACCEPTED_AT_ONCE = 16
# For those, and for the process's own files.
_SPARE_FILES = 192
_LEAST_CONNECTIONS = 16


def connection_limit(settings: ServerSettings) -> int:
    """Room for a full queue and as many idle connections. It raises the soft `ulimit -n` for it."""
    wanted = 2 * max(settings.max_num_queued_reqs, 512) + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - _SPARE_FILES, _LEAST_CONNECTIONS)


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, settings: ServerSettings, most_connections: int) -> None:
        class Connection(_Connection):
            limit, patience, waiting = most_connections, settings.client_timeout, OrderedDict()

        config = uvicorn.Config(
            app,
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=int(settings.client_timeout),
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for what it accepts at a time and for the kernel's queue.
        for listener in sockets or ():
            listener.listen(BACKLOG)


class _Connection(H11Protocol):
    """uvicorn times only the silence after an answer, and accepts connections without end."""

    limit: int
    patience: float
    waiting: "OrderedDict[_Connection, asyncio.TimerHandle]"
    """By how long ago each began to wait for a request. Some have one by now."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_request()
        if len(self.connections) > self.limit:
            self._make_room()

    def on_response_complete(self) -> None:
        self._wait_for_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _wait_for_request(self) -> None:
        self._stop_waiting()
        if not self.transport.is_closing():
            self.waiting[self] = self.loop.call_later(self.patience, self._close_if_silent)

    def _stop_waiting(self) -> None:
        if timer := self.waiting.pop(self, None):
            timer.cancel()

    def _close_if_silent(self) -> None:
        if self.cycle is None or self.cycle.response_complete:  # The gate times a body.
            self.transport.close()

    def _make_room(self) -> None:
        """Close the connection that has waited longest for a whole request."""
        while self.waiting:
            oldest = next(iter(self.waiting))
            oldest._stop_waiting()
            cycle = oldest.cycle
            if cycle is None or cycle.response_complete or cycle.more_body:
                oldest.transport.close()
                if not oldest.transport.get_write_buffer_size():
                    return
