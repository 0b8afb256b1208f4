"""Keeps connections that send nothing from using up the process's file descriptors."""

import asyncio
import resource
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections import OrderedDict
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from engine.server.listening import BACKLOG
from engine.server.settings import ServerSettings
from engine.server.tls import tls_context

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

        context = tls_context(settings)

        def new_protocol(**arguments: Any) -> asyncio.BaseProtocol:
            connection = Connection(**arguments)
            return _Tls(connection, context) if context else connection

        config = uvicorn.Config(
            app,
            http=cast(type[asyncio.Protocol], new_protocol),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=None if (level := settings.uvicorn_log_level) == "info" else level,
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
    tcp: asyncio.Transport | None = None
    """Beneath any TLS, whose own transport waits for the peer as it closes."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.tcp is None:
            self.accepted(transport)

    def accepted(self, tcp: asyncio.Transport) -> None:
        self.tcp = self.transport = tcp
        self.connections.add(self)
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
        if self.tcp and not self.tcp.is_closing():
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
            cycle, tcp = oldest.cycle, oldest.tcp
            if tcp and (cycle is None or cycle.response_complete or cycle.more_body):
                oldest.transport.close()
                if not tcp.get_write_buffer_size():
                    tcp.close()
                    return


class _Tls(SSLProtocol):
    """With uvicorn's own TLS, a connection would be neither counted nor timed in its handshake."""

    def __init__(self, connection: _Connection, context: ssl.SSLContext) -> None:
        super().__init__(connection.loop, connection, context, None, server_side=True)  # type: ignore[arg-type]
        self.__connection = connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.__connection.accepted(cast(asyncio.Transport, transport))
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        # If the handshake failed, nothing else tells it.
        self.__connection.connections.discard(self.__connection)
        self.__connection._stop_waiting()
