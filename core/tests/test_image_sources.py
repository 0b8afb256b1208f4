"""Where an image may come from, and how its file is read. All servers here are on loopback."""

import os
import struct
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

from engine import ConfigError, RequestError
from engine._settings import Settings
from engine.runtime.images import sources
from engine.runtime.images.decoding import as_file, decode
from engine.runtime.images.setup import check_settings

from support.vision import as_bytes, data_url, drawn

PNG = as_bytes(drawn(4, 4))
RED, WHITE = (255, 0, 0), (255, 255, 255)
# What a server sends at once, before it goes on with a byte at a time for 3 s.
SLOW_STARTS = {
    "/slow-header": b"X-Slow: ",
    "/slow-chunk-size": b"Transfer-Encoding: chunked\r\n\r\n",
    "/slow-body": b"\r\n",
}


def read(url, **flags):
    return sources.Sources(Settings(model="any", **flags)).read(url)


@contextmanager
def web_server():
    """Yields its port, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            path, _, target = self.path.partition("?")
            if path in SLOW_STARTS:
                with suppress(ConnectionError):
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n" + SLOW_STARTS[path])
                    for _ in range(150):
                        self.wfile.write(b"0")
                        time.sleep(0.02)
                return
            self.send_response({"/to": 302, "/loop": 307, "/gone": 404}.get(path, 200))
            self.send_header("Location", target or "/loop")
            if path == "/claims-much":
                self.send_header("Content-Length", str(2**40))
            if path == "/cut-short":
                self.send_header("Content-Length", str(len(PNG) + 7))
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with web_server() as server:
        yield server


def test_a_data_url_may_be_wrapped():
    url = data_url(PNG)
    assert read(url) == read(url[:40] + "\r\n" + url[40:], max_image_bytes=len(PNG)) == PNG
    with pytest.raises(RequestError, match="--max-image-bytes"):
        read(url, max_image_bytes=len(PNG) - 1)


@pytest.mark.parametrize("url", ["data:,", "data:image/png,abc", "data:;base64,a!é", "cat.png", ""])
def test_what_is_no_url_of_an_image_is_refused(url):
    with pytest.raises(RequestError, match="data:"):
        read(url)


def test_only_allowed_domains_are_asked(web):
    (port, asked), allowed = web, {"allowed_media_domains": ["127.0.0.1"]}
    here, other = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
    for url, flags, cause in (
        (f"{here}/a", {}, "is at '127.0.0.1', which is not among --allowed-media-domains"),
        (f"{other}/a", allowed, "is at 'localhost'"),
        (f"http://127.0.0.1@localhost:{port}/a", allowed, "a plain host"),
        (f"http://localhost\\@127.0.0.1:{port}/a", allowed, "a plain host"),
        (f"http://127.0.0.1:x:{port}/a", allowed, "URL is not valid"),
        (f"ftp://127.0.0.1:{port}/a", allowed, "must begin with"),
    ):
        with pytest.raises(RequestError, match=cause):
            read(url, **flags)
    assert asked == []
    assert read(f"{here}/to?/a", **allowed) == PNG
    with pytest.raises(RequestError, match="redirects to 'localhost'"):
        read(f"{here}/to?{other}/secret", **allowed)
    assert "/secret" not in asked


def test_a_url_may_have_spaces_and_any_letters(web):
    url = f"http://127.0.0.1:{web[0]}/Zürich am%20See.png?a=1&b=猫"
    assert read(url, allowed_media_domains=["127.0.0.1"]) == PNG
    assert web[1] == ["/Z%C3%BCrich%20am%20See.png?a=1&b=%E7%8C%AB"]


def test_a_redirect_reaches_no_file(web, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    flags = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": str(tmp_path)}
    with pytest.raises(RequestError, match="must begin with"):
        read(f"http://127.0.0.1:{web[0]}/to?file://{tmp_path}/a.png", **flags)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("gone", "answered 404"),
        ("loop", "over 5 redirects"),
        ("claims-much", "--max-image-bytes"),
        ("has-no-length", "--max-image-bytes"),
    ],
)
def test_a_failed_fetch_says_why(web, path, cause):
    flags = {"allowed_media_domains": ["127.0.0.1"], "max_image_bytes": len(PNG) - 1}
    with pytest.raises(RequestError, match=cause):
        read(f"http://127.0.0.1:{web[0]}/{path}", **flags)


def test_a_file_that_is_cut_short_is_refused(web):
    with pytest.raises(RequestError, match="hung up 7 bytes before the end"):
        read(f"http://127.0.0.1:{web[0]}/cut-short", allowed_media_domains=["127.0.0.1"])


@pytest.mark.parametrize("path", SLOW_STARTS)
def test_the_time_limit_is_for_the_whole_fetch(web, path, monkeypatch):
    monkeypatch.setattr(sources, "_FETCH_SECONDS", 0.2)
    start = time.monotonic()
    with pytest.raises(RequestError, match=r"timed out|took over 0\.2 s"):
        read(f"http://127.0.0.1:{web[0]}{path}", allowed_media_domains=["127.0.0.1"])
    assert time.monotonic() - start < 2.5


def test_only_files_in_the_allowed_folder_are_read(tmp_path):
    inside, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(PNG)
    (inside / "link.png").symlink_to(outside / "a b.png")
    (inside / "folder").symlink_to(outside)
    (inside / "own.png").symlink_to(inside / "a b.png")
    os.mkfifo(inside / "pipe")
    flags = {"allowed_local_media_path": str(inside)}
    assert read(f"file://{inside}/a%20b.png", **flags) == PNG
    assert read(f"file://{inside}/own.png", **flags) == PNG
    with pytest.raises(RequestError, match="start with --allowed-local-media-path"):
        read(f"file://{inside}/own.png")
    for name in ("link.png", "folder/a b.png", "folder/absent", "%2e%2e/media-private/a b.png"):
        with pytest.raises(RequestError, match="outside --allowed-local-media-path"):
            read(f"file://{inside}/{name}", **flags)
    for name in ("pipe", "absent", "", "a%00"):
        with pytest.raises(RequestError, match="cannot be read"):
            read(f"file://{inside}/{name}", **flags)
    with pytest.raises(RequestError, match="--max-image-bytes"):
        read(f"file://{inside}/own.png", max_image_bytes=9, **flags)


@pytest.mark.parametrize(
    "flags",
    [
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["*.example.com"]},
        {"allowed_media_domains": ["example.com:8080"]},
        {"allowed_local_media_path": __file__},
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": -1}},
    ],
)
def test_a_flag_that_would_not_do_what_it_seems_to_is_refused(flags):
    with pytest.raises(ConfigError, match="--" + next(iter(flags)).replace("_", "-")):
        check_settings(Settings(model="any", **flags))


def test_pixels_are_counted_before_any_is_decoded():
    header = b"IHDR" + struct.pack(">2I5B", 9000, 9000, 8, 2, 0, 0, 0)
    claimed = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    with pytest.raises(RequestError, match=r"9000x9000 pixels.*--max-image-pixels"):
        decode(claimed, 10**6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no known format"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "is HEIC"),
        (as_bytes(drawn(4, 4), "EPS"), "no known format"),
        (PNG[:60], "damaged"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(content, cause):
    with pytest.raises(RequestError, match=cause):
        decode(content, 100)


def test_a_photo_is_turned_upright(tmp_path):
    photo, exif = Image.new("RGB", (32, 16), WHITE), Image.Exif()
    photo.paste(RED, (0, 0, 16, 16))
    exif[0x0112] = 6  # The left side is the top.
    photo.save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as opened:
        files = (tmp_path / "a.jpg").read_bytes(), as_file(opened, 1000)
    for seen in (decode(content, 1000) for content in files):
        assert seen.size == (16, 32)
        assert seen.getpixel((8, 4)) == pytest.approx(RED, abs=4)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "options", "colour"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("P", 0, "GIF", {"transparency": 0}, WHITE),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, RED),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("I;16", 0x8000, "PNG", {}, (128, 128, 128)),
    ],
)
def test_colours_are_as_people_see_them(mode, value, kind, options, colour):
    seen = decode(as_bytes(Image.new(mode, (8, 8), value), kind, **options), 100)
    assert seen.getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_an_array_keeps_its_pixels():
    pixels = np.asarray(drawn(5, 3))
    assert np.array_equal(decode(as_file(pixels, 100), 100), pixels)
    for wrong in (pixels.astype(float), np.zeros((3, 5), np.float32), 7):
        with pytest.raises(RequestError, match="An image"):
            as_file(wrong, 100)
