"""How the server starts and ends, and how it treats a client that stalls."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

from support.servers import running_server, wait_until

FLAGS = ("--platform", "cpu", "--served-model-name", "tiny")


def open_streams(server, count, tokens, **fields):
    client = server.client()
    fields |= {"max_tokens": tokens, "stream": True, "extra_body": {"ignore_eos": True}}
    return [client.completions.create(model="tiny", prompt="x", **fields) for _ in range(count)]


def assert_exits(server, status, children):
    assert server.process.wait(120) == status
    assert children and not any(child.is_running() for child in children)
    assert "Traceback" not in server.log.read_text()


def assert_each_fails(streams, words):
    for stream in streams:
        with pytest.raises(openai.APIError, match=words):
            list(stream)


def test_a_killed_worker_fails_open_requests_and_the_server(tiny_model):
    with running_server(tiny_model, *FLAGS) as server, ThreadPoolExecutor(1) as pool:
        children = server.children()
        streams = open_streams(server, 8, 500, n=8)
        next(streams[0])
        whole = pool.submit(
            server.http().post,
            "/v1/completions",
            json={"prompt": "x", "max_tokens": 500, "ignore_eos": True},
        )
        wait_until(lambda: server.metric("num_requests_running") == 65)
        with server.http() as http:
            children[0].kill()
            assert whole.result().status_code == 503
            assert http.get("/health").status_code == 503
        assert_each_fails(streams, "killed by signal 9")
        assert_exits(server, 1, children)


@pytest.mark.slow
def test_a_hung_worker_fails_open_requests_and_the_server(tiny_model):
    with running_server(tiny_model, *FLAGS, "--step-timeout", "1") as server:
        children = server.children()
        with server.frozen_worker():
            assert_each_fails(open_streams(server, 1, 5), "not finished a step in 1 s")
            assert_exits(server, 1, children)


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(tiny_model):
    with running_server(tiny_model, *FLAGS, "--shutdown-timeout", "300") as server:
        children = server.children()
        with server.frozen_worker():
            streams = open_streams(server, 16, 50, stream_options={"include_usage": True})
            # As systemd and Slurm do, to every process.
            for process in (server.process, *children):
                process.terminate()
            wait_until(lambda: server.health() == 503)
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                open_streams(server, 1, 1)
        assert [list(stream)[-1].usage.completion_tokens for stream in streams] == [50] * 16
        assert_exits(server, 0, children)


@pytest.mark.slow
def test_sigterm_ends_what_has_not_finished_in_time(tiny_model):
    with running_server(tiny_model, *FLAGS, "--shutdown-timeout", "0.5") as server:
        children = server.children()
        with server.frozen_worker():
            streams = open_streams(server, 4, 50)
            server.process.terminate()
            assert_each_fails(streams, "closed")
            assert_exits(server, 0, children)


@pytest.mark.slow
def test_while_loading_health_is_503_and_sigterm_leaves_no_child(tiny_model):
    def has_worker():
        try:
            return any("executors" in " ".join(child.cmdline()) for child in server.children())
        except psutil.NoSuchProcess:
            return False

    with running_server(tiny_model, *FLAGS, warm=False) as server:
        assert server.health() == 503
        wait_until(has_worker, 400)
        children = server.children()
        with server.frozen_worker():
            response = httpx.get(f"{server.url}/v1/models", timeout=60)
            assert "still loading" in response.json()["error"]["message"]
            assert "access-control-allow-origin" not in response.headers
            server.process.send_signal(signal.SIGTERM)
            assert_exits(server, 0, children)


@pytest.mark.slow
def test_clients_that_stall_hold_up_nobody_and_are_dropped(tiny_model):
    def post(body, missing=0):
        tcp = socket.socket()
        tcp.settimeout(120)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        tcp.connect(("127.0.0.1", urlsplit(server.url).port))
        tcp.sendall(
            "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body) + missing}\r\n\r\n{body}".encode()
        )
        return tcp

    flood = {"prompt": "x", "n": 16, "max_tokens": 500, "ignore_eos": True, "logprobs": 20}
    with (
        running_server(tiny_model, *FLAGS, "--client-timeout", "2") as server,
        post("{", missing=1) as never_finishes,
        post(json.dumps({**flood, "stream": True})) as never_reads,
    ):
        assert server.client().completions.create(model="tiny", prompt="x", max_tokens=2).choices
        assert never_finishes.recv(12) == b"HTTP/1.1 408"
        process, peer = psutil.Process(server.process.pid), never_reads.getsockname()
        wait_until(lambda: all(tcp.raddr != peer for tcp in process.net_connections()))
        wait_until(lambda: server.log.read_text().count("POST /v1/completions 200") == 2)
        wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
