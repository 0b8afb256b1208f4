"""What an operator sees: metrics, the dashboard, the log and the status routes."""

import asyncio
import json
import logging
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine import ConfigError, EngineError, SamplingParams
from engine._settings import Settings
from engine.runtime.logs import log_to_stderr
from engine.runtime.request import Delta
from engine.runtime.start import start_engine
from engine.server import metrics as metrics_module
from engine.server import stats_log
from engine.server.metrics import Metrics, Recorder

from support.in_process import held_at_second_token, serving
from support.servers import running_server, wait_until

NAME, KEY = "acme/tiny", "sesame"
DASHBOARD = Path(__file__).parents[2] / "deploy/grafana-dashboard.json"
FIVE = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, NAME, KEY) as server:
        yield server


@pytest.fixture
def http(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60) as http:
        yield http


@pytest.fixture
def line_of(caplog):
    caplog.set_level(logging.INFO, "engine")

    def line_of(response):
        def found():
            mark = f" id={response.headers['x-request-id']} "
            return [line for line in caplog.messages if mark in f"{line} "]

        wait_until(found, 30)
        (line,) = found()
        return re.sub(r" [\d.]+ s id=\S+", "", line)

    return line_of


def samples(metrics):
    return [sample for family in metrics.registry.collect() for sample in family.samples]


def total(metrics, name, **labels):
    found = [s for s in samples(metrics) if s.name == name and labels.items() <= s.labels.items()]
    return sum(sample.value for sample in found)


def test_each_phase_of_a_request_is_timed(server, monkeypatch):
    metrics = Metrics(NAME, server.engine.replicas, Settings(model=NAME))
    request = server.engine.intake.request([7] * 40, SamplingParams(n=2))
    clock = iter([101, 105, 109, 111, 117])
    monkeypatch.setattr(metrics_module, "time", type("Time", (), {"monotonic": clock.__next__}))
    recorder = Recorder(metrics, arrival=100)
    request.choices[0].sequence.scheduled_at, request.choices[1].sequence.scheduled_at = 102, 108
    for index, tokens, reason in [(0, 1, None), (1, 1, "stop"), (0, 3, None), (0, 1, "length")]:
        request.output.outputs[index].token_ids += [1] * tokens
        recorder.record(request, Delta(index, "", [1] * tokens, finish_reason=reason))

    expected = {
        "request_queue_time_seconds": [1, 7],
        "request_prefill_time_seconds": [3, 1],
        "request_decode_time_seconds": [12, 0],
        "request_inference_time_seconds": [15, 1],
        "request_time_per_output_token_seconds": [12 / 4],
        "time_to_first_token_seconds": [5, 9],
        "inter_token_latency_seconds": [6, 6],
        "e2e_request_latency_seconds": [17, 9],
        "request_prompt_tokens": [40],
        "request_generation_tokens": [5, 1],
        "request_max_num_generation_tokens": [5],
    }
    for name, values in expected.items():
        found = total(metrics, f"vllm:{name}_count"), total(metrics, f"vllm:{name}_sum")
        assert found == (len(values), sum(values)), name


def test_one_replica_has_no_engine_label_and_tells_its_cache(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    found = {s.name: s.labels for family in families for s in family.samples}
    assert not any("engine" in labels for labels in found.values())
    assert found["vllm:cache_config_info"] == {
        "model_name": NAME,
        "block_size": "16",
        # A block is 2 layers of 16 keys and values, each 32 floats. One block is for padding.
        "num_gpu_blocks": str(2**20 // (2 * 16 * 2 * 32 * 4) - 1),
        "cache_dtype": "auto",
        "enable_prefix_caching": "True",
        "gpu_memory_utilization": "0.9",
    }


@pytest.fixture
def two_replicas(server, tiny_model):
    """Their metrics, after the second has served a request; and that replica."""
    settings = Settings(model=tiny_model, platform="cpu", kv_cache_memory_bytes=2**20)
    with closing(start_engine(settings).loop) as second:
        metrics = Metrics(NAME, [server.engine.loop, second], settings)
        stats = stats_log.StatsLog(metrics.registry)
        service = replace(server.service, loop=second, metrics=metrics)
        request = service.intake.request([7] * 40, SamplingParams(max_tokens=5, ignore_eos=True))
        request.replica = 1

        async def run():
            async for _ in service.updates([request], 0.0):
                pass

        asyncio.run(run())
        yield metrics, second, stats


def test_replicas_are_counted_apart(two_replicas):
    metrics, second, _ = two_replicas

    def by_replica(name):
        return [total(metrics, f"vllm:{name}", engine=engine) for engine in "01"]

    assert all("engine" in s.labels for s in samples(metrics) if s.name.startswith("vllm:"))
    assert by_replica("generation_tokens_total") == [0, 5]
    assert by_replica("engine_up") == [1, 1]
    second.close()
    second.scheduler.running.append("as it was at its death")
    assert by_replica("engine_up") == [1, 0]
    assert by_replica("num_requests_running") == [0, 0]


def test_the_periodic_line_is_for_replicas_that_had_work(two_replicas, caplog, monkeypatch):
    stats = two_replicas[2]
    clock = iter([stats._since + 10, stats._since + 20])
    monkeypatch.setattr(stats_log, "time", type("Time", (), {"monotonic": clock.__next__}))
    with caplog.at_level(logging.INFO, "engine"):
        stats.log()
        stats.log()
    assert caplog.messages == [
        "Engine 1: 4.0 prompt tokens/s, 0.5 generated tokens/s, 0 running, 0 waiting, "
        "KV cache 0.0% full, prefix cache hits 0.0%"
    ]


def test_all_that_the_dashboard_queries_is_exported(two_replicas):
    metrics = two_replicas[0]
    metrics.count_response("/v1/models", "GET", 200)
    exported = {sample.name: sample.labels.keys() for sample in samples(metrics)}
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [(target["expr"], target["legendFormat"]) for target in targets]
    queries += [(v["query"], "") for v in dashboard["templating"]["list"] if v["type"] == "query"]
    # PromQL's own words, and the label that Prometheus adds.
    known = {"sum", "count", "rate", "histogram_quantile", "label_values", "by", "and", "on"}
    known |= {"instance"}
    assert len(queries) > 20
    for query, legend in queries:
        words = set(re.findall(r"[a-z][\w:]*", re.sub(r'".*?"|\[.*?\]', "", query))) - known
        names = words & exported.keys()
        labels = {label for name in names for label in exported[name]}
        assert names and words - names <= labels, query
        assert set(re.findall(r"{{(\w+)}}", legend)) - known <= words & labels, legend


def test_statuses_are_counted_under_labels_that_no_client_chooses(server, http):
    def counts():
        found = (s for s in samples(server.service.metrics) if s.name == "http_requests_total")
        return {tuple(sample.labels.values()): sample.value for sample in found}

    before = counts()
    http.get("/health")
    http.get("/v1/models/private")
    http.request("PRIVATE", "/private")
    http.post("/v1/completions", json=FIVE)
    http.post("/v1/completions", json=FIVE, headers={"Authorization": ""})
    wait_until(lambda: sum(counts().values()) >= sum(before.values()) + 4, 30)
    assert {labels for labels, count in counts().items() if count > before.get(labels, 0)} == {
        ("/v1/models/{model}", "GET", "4xx", "404"),
        ("none", "other", "4xx", "404"),
        ("/v1/completions", "POST", "2xx", "200"),
        ("/v1/completions", "POST", "4xx", "401"),
    }


def test_a_request_id_is_echoed_if_it_is_safe_and_else_made(http, line_of):
    for given in ("trace-1", "Root=1-a;Parent=b", "x" * 128):
        response = http.get("/nothing", headers={"X-Request-Id": given})
        assert response.headers.get_list("x-request-id") == [given]
        assert line_of(response).startswith("127.0.0.1 GET /nothing 404")
    unsafe = [b"", b"a b", b'a"', b"a\\", b"a\tb", b"\xff", b"x" * 129]
    made = {
        http.get("/health", headers={"X-Request-Id": i}).headers["x-request-id"] for i in unsafe
    }
    assert len(made) == len(unsafe) and all(re.fullmatch("[0-9a-f]{32}", i) for i in made)


@pytest.mark.parametrize("stream", [False, True])
def test_the_line_has_the_token_counts(http, line_of, stream):
    http.post("/v1/completions", json=FIVE)
    response = http.post("/v1/completions", json={**FIVE, "n": 2, "stream": stream})
    assert line_of(response) == (
        "127.0.0.1 POST /v1/completions 200 prompt_tokens=40 cached_tokens=32 generated_tokens=10"
    )


def test_the_line_says_why_a_request_was_refused_and_stays_one_short_line(http, line_of):
    response = http.post("/v1/completions", json={"prompt": "x" * 600})
    assert "400 error=\"This model's maximum context length is 512" in line_of(response)
    line = line_of(
        http.post("/v1/completions", json={"prompt": "x", "logit_bias": {"\n" * 999: []}})
    )
    assert " 400 error=" in line and line.isprintable() and len(line) < 500


def test_an_unexpected_exception_has_an_id_and_a_line(server, http, line_of, monkeypatch):
    monkeypatch.setattr(server.engine.intake, "params", None)
    response = http.post("/v1/completions", json=FIVE)
    assert ' 500 error="The server has failed' in line_of(response)


def test_a_hang_up_is_counted_and_logged_and_load_counts_it_meanwhile(server, http, line_of):
    metrics, body = server.service.metrics, {**FIVE, "n": 3, "stream": True}
    before = total(metrics, "vllm:request_aborted_total")
    with held_at_second_token():
        with http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            assert http.get("/load").json() == {"server_load": 1}
        assert re.search(r'200 prompt_tokens=40 .* dropped="The connection', line_of(response))
        wait_until(lambda: total(metrics, "vllm:request_aborted_total") == before + 3, 30)
    assert http.get("/load").json() == {"server_load": 0}


def test_a_failure_in_mid_stream_is_counted_and_logged(server, http, line_of):
    names = ("vllm:request_failed_total", "vllm:request_aborted_total")
    failed, aborted = (total(server.service.metrics, name) for name in names)
    with held_at_second_token(EngineError("It broke.")) as release:
        release.set()
        response = http.post("/v1/completions", json={**FIVE, "stream": True})
    assert re.search(r' 200 .* generated_tokens=1 error="It broke."$', line_of(response))
    assert [total(server.service.metrics, name) for name in names] == [failed + 1, aborted]


def test_ping_needs_no_key_and_load_does(server):
    with httpx.Client(base_url=server.url, timeout=60) as stranger:
        assert stranger.get("/ping").status_code == stranger.post("/ping").status_code == 200
        assert stranger.get("/load").status_code == 401


def test_a_model_is_found_by_an_id_with_a_slash(server, http):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    assert [client.models.retrieve(NAME)] == client.models.list().data
    assert http.get(f"/v1/models/{NAME}").json()["max_model_len"] == 512
    assert http.get("/v1/models/").json() == http.get("/v1/models").json()
    with pytest.raises(openai.NotFoundError, match=NAME):
        client.models.retrieve("acme")


def test_the_level_comes_from_the_environment(monkeypatch, capsys):
    logger = logging.getLogger("engine")
    for name, value in {"propagate": False, "handlers": [], "level": logging.NOTSET}.items():
        monkeypatch.setattr(logger, name, value)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "loud")
    with pytest.raises(ConfigError, match="VLLM_LOGGING_LEVEL is 'LOUD'"):
        log_to_stderr()
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "warning")
    log_to_stderr()
    logger.info("Hidden.")
    logger.warning("Shown.")
    logger.setLevel(logging.NOTSET)  # Which also empties the logger's cache of levels.
    assert re.fullmatch(r"WARNING \d{4}-\d\d-\d\d [\d:]{8} Shown.\n", capsys.readouterr().err)


@pytest.mark.slow
def test_a_log_file_has_dated_lines_with_throughput_and_no_progress_bar(tiny_model):
    with running_server(tiny_model, "--platform", "cpu") as server, server.http() as http:
        http.post("/v1/completions", json=FIVE).raise_for_status()
        wait_until(lambda: "generated tokens/s" in server.log.read_text())
        lines = server.log.read_text().splitlines()
    assert [line for line in lines if not re.match(r"[A-Z]+ \d{4}-\d\d-\d\d [\d:]{8} ", line)] == []
    assert sum("POST /v1/completions 200" in line for line in lines) == 1
