"""What one client can make the server hold: connections, bodies and parsed values."""

import socket
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from engine.server.admission import Load, Reservation
from engine.server.errors import ApiError
from engine.server.settings import ServerSettings
from engine.server.transport.json_route import _check_value_count

from support.servers import running_server

FEW_FILES = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, "-m", "engine")
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "--platform", "cpu", "--client-timeout", "2"
    with running_server(tiny_model, *flags, command=FEW_FILES) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)


def test_connections_that_send_no_request_are_closed(server):
    with connect(server) as silent, connect(server) as halfway, connect(server) as reused:
        halfway.sendall(b"GET /health HTTP/1.1\r\nHo")
        reused.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert reused.recv(4096).startswith(b"HTTP/1.1 200")
        reused.sendall(b"GET /hea")
        assert [tcp.recv(4096) for tcp in (silent, halfway, reused)] == [b""] * 3


def test_more_connections_than_files_stop_neither_health_nor_a_stream(server):
    body = {"prompt": "x", "max_tokens": 5, "ignore_eos": True, "stream": True}
    with server.http() as http, ExitStack() as stack:
        with server.frozen_worker():
            stream = stack.enter_context(http.stream("POST", "/v1/completions", json=body))
            for _ in range(400):
                stack.enter_context(connect(server))
            assert server.health() == 200
        assert stream.read().count(b"data: ") == 6
    assert "Too many open files" not in server.log.read_text()


@pytest.mark.parametrize(
    ("item", "count", "status"),
    [
        ("[]", 300_000, 413),
        ('"\\\\"', 300_000, 413),
        ("1", 3_100_000, 413),
        ("1", 300_000, 200),
        ('"\\"' + "[{," * 100 + '"', 3000, 200),
    ],
    ids=["arrays", "strings", "numbers", "fewer numbers", "brackets in text"],
)
def test_a_body_of_too_many_values_is_not_parsed(server, item, count, status):
    body = f'{{"prompt": "x", "max_tokens": 1, "unknown": [{",".join([item] * count)}]}}'
    with server.http() as http:
        assert http.post("/v1/completions", content=body, headers=JSON).status_code == status


def test_large_bodies_have_a_limit_together_and_small_ones_still_pass():
    load, settings = Load(), ServerSettings(max_body_bytes=1 << 20)
    *held, refused, small = (Reservation(load, settings) for _ in range(18))
    for claim in held:
        claim.reserve_body_bytes(1 << 20)
    with pytest.raises(ApiError, match="429"):
        refused.reserve_body_bytes(1 << 20)
    small.reserve_body_bytes(1000)
    for claim in (*held, refused, small):
        claim.release()
    assert load == Load()


def test_large_requests_leave_room_in_the_queue_for_small_ones():
    load, settings = Load(), ServerSettings()
    Reservation(load, settings).reserve_choices(2048)
    with pytest.raises(ApiError, match="429"):
        Reservation(load, settings).reserve_choices(2048)
    for _ in range(2048):
        Reservation(load, settings).reserve_choices(1)
    assert load.choices == settings.max_num_queued_reqs


def test_the_limit_on_json_values_grows_with_the_largest_body():
    body = b"[" + b"[]," * 300_000 + b"1]"
    with pytest.raises(ApiError, match="raise --max-body-bytes"):
        _check_value_count(body, ServerSettings())
    _check_value_count(body, ServerSettings(max_body_bytes=32 * 2**20))
