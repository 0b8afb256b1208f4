"""The server's state: loading, serving, draining or dead."""

import sys
from dataclasses import dataclass, field

from engine._errors import EngineDeadError
from engine.server.admission import Load
from engine.server.errors import ApiError
from engine.server.service import Service


@dataclass
class ServerState:
    """The main thread sets `loaded` and `draining`; the event loop keeps the counts."""

    loaded: Service | None = None
    draining: bool = False
    open_requests: int = 0
    load: Load = field(default_factory=Load)
    max_connections: int = sys.maxsize

    @property
    def service(self) -> Service:
        if self.loaded is None:
            raise ApiError(503, "The model is still loading. Wait until /health answers 200.")
        return self.loaded

    def check_serving(self) -> None:
        if death := self.service.loop.death:
            raise EngineDeadError(str(death))
        if self.draining:
            raise ApiError(503, "The server is shutting down. Send the request to another.")
