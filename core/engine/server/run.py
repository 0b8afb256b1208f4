"""Startup and shutdown. HTTP has a thread of its own; this one loads, watches and shuts down."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import psutil

from engine._errors import EngineDeadError
from engine._settings import Settings
from engine.runtime.logs import log_to_stderr
from engine.runtime.start import start_engine
from engine.server.app import create_app
from engine.server.metrics import Metrics
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine.server.stats_log import STATS_SECONDS, StatsLog
from engine.server.transport.connections import HttpServer, connection_limit
from engine.server.transport.listening import is_local, listen, url_of
from engine.server.transport.request_log import RequestLog
from engine.text.parsers import choose_parsers

if TYPE_CHECKING:
    from engine.runtime.engine import Engine

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# Time for the last responses to reach clients: open requests' errors, and a dead engine's 503.
_GRACE_SECONDS = 2
# While a pool thread works on a large request, a step waits this long at each GIL handover.
_THREAD_SWITCH_SECONDS = 0.001


def serve(engine_settings: Settings, settings: ServerSettings) -> None:
    """Returns after a signal. Raises `EngineDeadError` if the engine fails."""
    log_to_stderr("uvicorn")
    state = ServerState(max_connections=connection_limit(settings))
    # The port comes first: loading can take minutes, and would be wasted.
    with (
        listen(settings) as listener,
        _signals(state) as signals,
        _http(listener, settings, state) as http,
    ):
        logger.info(
            "Listening on %s. /health is 503 until the model is loaded.", url_of(listener, settings)
        )
        engine = start_engine(engine_settings)
        with closing(engine.loop) as loop:
            service = _prepare(engine, engine_settings, settings)
            stats = StatsLog(service.metrics.registry)
            state.loaded = service
            _announce(listener, settings)
            while not _wait_until(
                lambda: signals or loop.death or not http.is_alive(), STATS_SECONDS
            ):
                if not settings.disable_log_stats:
                    stats.log()
            if signals:
                state.draining, timeout = True, settings.shutdown_timeout
                logger.info("Stopping. Open requests get %g s, or until another signal.", timeout)
                _wait_until(lambda: not state.open_requests or signals[1:] or loop.death, timeout)
            if loop.death or not signals:
                time.sleep(_GRACE_SECONDS)
                raise loop.death or EngineDeadError("The HTTP server has failed. See the log.")


def _prepare(engine: "Engine", engine_settings: Settings, settings: ServerSettings) -> Service:
    engine.loop.step_timeout = settings.step_timeout
    engine.prepare_for_chat()
    names = list(settings.served_model_name or [engine_settings.model])
    tool_call_parser, reasoning_parser = choose_parsers(
        engine.intake.optional_tokenizer, settings.tool_call_parser, settings.reasoning_parser
    )
    gc.freeze()  # A full collection would walk all of torch, and stall every stream meanwhile.
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    return Service(
        engine.intake,
        engine.loop,
        engine_settings.model,
        names,
        Metrics(names[0], engine.replicas, engine_settings),
        tool_call_parser,
        reasoning_parser,
        len(engine.replicas),
    )


def _announce(listener: socket.socket, settings: ServerSettings) -> None:
    logger.info("Serving on %s", url_of(listener, settings))
    if is_local(listener):
        logger.info("Only this machine can connect. To let others in, add --host 0.0.0.0.")
    elif not settings.api_key:
        logger.warning(
            "Anyone who reaches this port can use the model. To limit it, add --api-key."
        )


@contextmanager
def _http(
    listener: socket.socket, settings: ServerSettings, state: ServerState
) -> Iterator[threading.Thread]:
    write_lines = not settings.disable_uvicorn_access_log
    app = RequestLog(create_app(settings, state), state, write_lines=write_lines)
    server = HttpServer(app, settings, state.max_connections)
    # A daemon, so that a client that does not read cannot keep the process alive.
    thread = threading.Thread(
        target=server.run, args=([listener],), name="engine-http", daemon=True
    )
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join(_GRACE_SECONDS)


@contextmanager
def _signals(state: ServerState) -> Iterator[list[int]]:
    """The signals to stop that have come since the model was loaded."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if state.loaded is None:
            _abandon_loading()
        received.append(number)

    before = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _abandon_loading() -> None:
    # No request is open yet. An exception might be swallowed by an import, or wait for a download.
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, _GRACE_SECONDS)
    os._exit(0)


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met
