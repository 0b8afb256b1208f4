"""Keeps idle connections from using up the process's file descriptors."""

import asyncio
import resource
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections import OrderedDict
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from engine.server.settings import ServerSettings
from engine.server.transport.listening import BACKLOG
from engine.server.transport.tls import tls_context

# Connections are accepted this many at a time, and counted a few event loop iterations later.
_ACCEPT_BATCH = 16
# For those, and for the process's own files.
_RESERVED_FILES = 192
_MIN_CONNECTIONS = 16


def connection_limit(settings: ServerSettings) -> int:
    """Enough for a full queue and as many idle connections. Raises the soft `ulimit -n`."""
    wanted = 2 * max(settings.max_num_queued_reqs, 512) + _RESERVED_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - _RESERVED_FILES, _MIN_CONNECTIONS)


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, settings: ServerSettings, max_connections: int) -> None:
        class Connection(_Connection):
            limit, timeout, waiting = max_connections, settings.client_timeout, OrderedDict()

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
            backlog=_ACCEPT_BATCH,
            timeout_keep_alive=int(settings.client_timeout),
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for what it accepts at a time and for the kernel's queue.
        for listener in sockets or ():
            listener.listen(BACKLOG)


class _Connection(H11Protocol):
    """Adds what uvicorn lacks: a timeout on the first request, and eviction of idle connections."""

    limit: int
    timeout: float
    waiting: "OrderedDict[_Connection, asyncio.TimerHandle]"
    """Oldest first, by when each began to wait for a request. Some have since received one."""
    tcp: asyncio.Transport | None = None
    """The raw transport. TLS's own waits for the peer when it closes."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.tcp is None:
            self.accepted(transport)

    def accepted(self, tcp: asyncio.Transport) -> None:
        self.tcp = self.transport = tcp
        self.connections.add(self)
        self._wait_for_request()
        if len(self.connections) > self.limit:
            self._evict_oldest()

    def on_response_complete(self) -> None:
        self._wait_for_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _wait_for_request(self) -> None:
        self._stop_waiting()
        if self.tcp and not self.tcp.is_closing():
            self.waiting[self] = self.loop.call_later(self.timeout, self._close_if_idle)

    def _stop_waiting(self) -> None:
        if timer := self.waiting.pop(self, None):
            timer.cancel()

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:  # The gate times a body.
            self.transport.close()

    def _evict_oldest(self) -> None:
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
