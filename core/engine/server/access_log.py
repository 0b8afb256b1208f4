"""The log's line for each request."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.server.status import is_probe

logger = logging.getLogger(__name__)

_HUNG_UP = 499


class AccessLog:
    """A line for each request when it ends, with nothing of its query, headers or body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_probe(scope):
            return await self._app(scope, receive, send)
        start, status = time.monotonic(), _HUNG_UP

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            status = 500
            raise
        finally:
            client, _ = scope.get("client") or ("-", 0)
            words = (client, scope["method"], scope["path"][:200])
            line = " ".join(quote(word, safe="/:") for word in words)
            logger.info("%s %d %.3f s", line, status, time.monotonic() - start)
