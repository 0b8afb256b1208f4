"""The bytes behind an image's URL, from where the operator allows."""

import base64
import os
import stat
import string
import urllib.request
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from engine._errors import RequestError
from engine._settings import Settings
from engine.runtime.images.deadline import DeadlineHandler

_FETCH_SECONDS, _MAX_REDIRECTS, _MAX_URL_LENGTH = 10, 5, 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_AS_DATA = "Send the image as a data: URL"


class Sources:
    def __init__(self, settings: Settings) -> None:
        self._max_bytes = settings.max_image_bytes
        self._domains = {name.lower().strip("[]") for name in settings.allowed_media_domains or ()}
        folder = settings.allowed_local_media_path
        self._folder = Path(folder).resolve() if folder else None

    def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return self._decoded(url)
        if (parts := _split(url)).scheme == "file":
            return self._file(parts)
        return self._fetched(url)

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RequestError(
                f"An image has more than {self._max_bytes:,} bytes. "
                "Send a smaller one, or raise --max-image-bytes."
            )

    def _decoded(self, url: str) -> bytes:
        kind, _, data = url.partition(",")
        data = data.replace("\n", "").replace("\r", "")  # As the base64 command wraps it.
        self.check_size(len(data.rstrip("=")) * 3 // 4)
        try:
            if not kind.lower().endswith(";base64"):
                raise ValueError("it does not say base64")
            return base64.b64decode(data, validate=True)
        except ValueError as error:
            raise RequestError(
                f"An image's data: URL is not valid ({error}). "
                "Write it as data:image/png;base64,DATA."
            ) from error

    def _file(self, parts: SplitResult) -> bytes:
        if self._folder is None:
            raise RequestError(
                f"Files are not read here. {_AS_DATA}, or start with --allowed-local-media-path."
            )
        try:
            path = Path(os.path.realpath(unquote(parts.path)))
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
                raise RequestError(
                    f"An image's file is outside --allowed-local-media-path. {_AS_DATA}."
                )
            # Without blocking, since a named pipe would wait for its writer.
            flags = os.O_NONBLOCK | os.O_NOFOLLOW
            with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
                if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                    raise ValueError("it is not a plain file")
                self.check_size(status.st_size)
                return file.read(status.st_size)
        except RequestError:
            raise
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise RequestError(
                f"An image's file cannot be read ({cause}). Check its path."
            ) from error

    def _fetched(self, url: str) -> bytes:
        # It has no handler for redirects, so that each is checked here before it is followed.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(DeadlineHandler(_FETCH_SECONDS))
        opener.addheaders = [("User-Agent", "engine")]
        try:
            for redirects in range(_MAX_REDIRECTS + 1):
                self._check_domain(url, "redirects to" if redirects else "is at")
                # Python reads a redirect's header as Latin-1.
                url = _quoted(_split(url), "latin-1" if redirects else "utf-8")
                with opener.open(url) as response:
                    if response.status not in _REDIRECTS:
                        return self._body(response)
                    url = urljoin(url, response.headers.get("Location", ""))
            raise ValueError(f"over {_MAX_REDIRECTS} redirects")
        except RequestError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            raise RequestError(
                f"An image cannot be fetched ({str(error)[:200]}). Check its URL."
            ) from error

    def _check_domain(self, url: str, verb: str) -> None:
        parts = _split(url)
        # Libraries differ on which host a URL with a user's name means.
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or not parts.hostname:
            raise RequestError(
                "An image's URL must begin with data:, file://, or http(s):// and a plain host. "
                f"{_AS_DATA}."
            )
        if parts.hostname not in self._domains:
            raise RequestError(
                f"An image {verb} {parts.hostname[:200]!r}, which is not among "
                f"--allowed-media-domains. {_AS_DATA}, or add the domain."
            )

    def _body(self, response: HTTPResponse) -> bytes:
        if response.status != 200:
            raise ValueError(f"its server answered {response.status}")
        self.check_size(response.length or 0)
        content = bytearray()
        while piece := response.read1(1 << 16):
            content += piece
            self.check_size(len(content))
        if response.length:
            raise ValueError(f"its server hung up {response.length:,} bytes before the end")
        return bytes(content)


def _split(url: str) -> SplitResult:
    try:
        if len(url) > _MAX_URL_LENGTH:
            raise ValueError("it is too long")
        parts = urlsplit(url)
        _ = parts.port  # It refuses any but a number. urllib would take the rest for the host.
        return parts
    except ValueError as error:
        raise RequestError(f"An image's URL is not valid ({error}). {_AS_DATA}.") from error


def _quoted(parts: SplitResult, encoding: str) -> str:
    """As a browser sends a URL that has spaces, or letters beyond ASCII."""
    path, query = (quote(x, string.punctuation, encoding) for x in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()
