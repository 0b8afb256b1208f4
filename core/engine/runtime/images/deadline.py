"""One time limit for a whole HTTP request.

urllib's timeout is for each read from the socket, so a server that sends its headers or its body a
byte at a time never reaches it.
"""

import io
import socket
import time
from http.client import HTTPConnection, HTTPResponse
from typing import Any, cast
from urllib.request import HTTPHandler, HTTPSHandler, Request


class DeadlineHandler(HTTPHandler, HTTPSHandler):
    """All that it opens, redirects included, raises `TimeoutError` that many seconds from now."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def seconds_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"it took over {self._seconds} s")
        return seconds

    def do_open(self, http_class: Any, req: Request, **options: Any) -> HTTPResponse:
        def connect(*arguments: Any, **keywords: Any) -> HTTPConnection:
            connection = http_class(*arguments, **keywords | {"timeout": self.seconds_left()})
            connection.response_class = self._response
            return cast(HTTPConnection, connection)

        return super().do_open(connect, req, **options)

    def _response(self, sock: socket.socket, *arguments: Any, **keywords: Any) -> HTTPResponse:
        response = HTTPResponse(sock, *arguments, **keywords)
        response.fp = io.BufferedReader(_Reader(response.fp.detach(), sock, self))
        return response


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: socket.socket, limit: DeadlineHandler) -> None:
        self._raw, self._socket, self._limit = raw, sock, limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._limit.seconds_left())
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
