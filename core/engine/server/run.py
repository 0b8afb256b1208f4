"""Takes the port, starts the engine and serves until told to stop."""

import ipaddress
import logging
import socket
from contextlib import closing

import uvicorn

from engine._errors import ConfigError
from engine._settings import Settings
from engine.runtime.start import start_engine
from engine.server.app import create_app
from engine.server.service import Service

logger = logging.getLogger(__name__)


def serve(settings: Settings, host: str, port: int, model_names: list[str]) -> None:
    # The port comes first: loading can take minutes, and would be wasted.
    with _listen(host, port) as listener:
        engine = start_engine(settings)
        with closing(engine.loop):
            app = create_app(Service(engine.intake, engine.loop, settings.model, model_names))
            _announce(listener)
            uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = str(error).partition(" (while")[0].rstrip(".")
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host."
        ) from error


def _announce(listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    if ipaddress.ip_address(address).is_loopback:
        logger.info("Only this machine can connect. To let others in, add --host 0.0.0.0.")
