"""The routes, through the real `openai` client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from engine import RequestError, SamplingParams
from engine.server.app import _pinned_replica

from support.servers import running_server, wait_until

HI = [{"role": "user", "content": "Hi"}]
JSON = {"Content-Type": "application/json"}
LONG = {
    "/v1/completions": {"prompt": "x", "max_tokens": 400, "ignore_eos": True},
    "/v1/responses": {"input": "x", "max_output_tokens": 400, "ignore_eos": True},
    "/v1/messages": {"messages": HI, "max_tokens": 400, "ignore_eos": True},
}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = (
        "--platform cpu --served-model-name tiny --root-path /llm --max-body-bytes 64K "
        '--max-num-queued-reqs 24 --allowed-origins ["https://app.example"]'
    )
    with running_server(tiny_model, *flags.split(), key="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with server.http() as http:
        yield http


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def test_it_listens_on_loopback_and_lists_its_model(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_http_and_python_give_the_same_answer(client, tiny_llm):
    expected = tiny_llm.chat(HI, SamplingParams(seed=5, max_tokens=20, logprobs=2))[0]
    answer = client.chat.completions.create(
        model="tiny", messages=HI, seed=5, max_tokens=20, logprobs=True, top_logprobs=2
    )
    assert answer.choices[0].message.content == expected.outputs[0].text
    assert answer.usage.prompt_tokens == len(expected.prompt_token_ids)
    total = sum(token.logprob for token in answer.choices[0].logprobs.content)
    assert total == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)


def test_concurrent_streams_join_to_the_whole_answers(client):
    def ask(seed):
        request = {"model": "tiny", "messages": HI, "seed": seed, "max_tokens": 30}
        whole = client.chat.completions.create(**request)
        usage = {"include_usage": True}
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=usage)
        assert (
            "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
        )
        assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(16)))


def test_several_prompts_and_choices_are_indexed_in_order(client):
    answer = client.completions.create(
        model="tiny", prompt=["ab", "cd"], n=2, echo=True, max_tokens=3
    )
    assert [(c.index, c.text[:2]) for c in answer.choices] == list(
        enumerate(["ab", "ab", "cd", "cd"])
    )


def test_echo_scores_the_prompt(client):
    answer = client.completions.create(
        model="tiny", prompt="abc", echo=True, logprobs=1, max_tokens=0
    )
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == ["<s>", "a", "b", "c"]
    assert logprobs.token_logprobs[0] is None and max(logprobs.token_logprobs[1:]) < 0


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": [10**6]},
        {"prompt": "x" * 600},
        {"max_tokens": 600},
        {"top_k": 0.01},
        {"use_beam_search": True},
    ],
)
def test_bad_input_is_a_400_and_the_next_request_is_served(http, client, fields):
    response = http.post("/v1/completions", json={"prompt": "x", **fields})
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)
    assert client.completions.create(model="tiny", prompt="x", max_tokens=1).choices


def test_another_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        client.completions.create(model="huge", prompt="")  # The name is checked first.


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b'{"prompt": ', JSON, 400, "not valid JSON"),
        (b'{"prompt": "x", "user": ' + b"[" * 900 + b"]" * 900 + b"}", JSON, 400, "recursion"),
        (b'{"prompt": "caf\xe9"}', JSON, 400, "UTF-8"),
        (b'{"prompt": "x", "model": "\\ud800"}', JSON, 400, "not valid JSON"),
        (b'{"prompt": "x", "temperature": NaN}', JSON, 400, "not valid JSON"),
        (b'{"prompt": "x", "temperature": 1e999}', JSON, 400, "temperature"),
        (b"[]", JSON, 400, "The body"),
        (b"", JSON, 400, "The body"),
        (b'{"prompt": "x"}', {"Content-Type": "text/plain"}, 415, "application/json"),
        (b" " * 65537, JSON, 413, "65,536 bytes"),
        ([b" " * 40000] * 2, JSON, 413, "65,536 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_in_openais_shape(http, body, headers, status, words):
    content = iter(body) if isinstance(body, list) else body  # An iterator is sent in chunks.
    response = http.post("/v1/completions", content=content, headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, status)
    assert words in error["message"]


def test_a_body_may_have_a_bom_and_fill_the_limit(http):
    body = b'\xef\xbb\xbf{"prompt": "x", "max_tokens": 1}'.ljust(65536)
    assert http.post("/v1/completions", content=body, headers=JSON).status_code == 200


def test_unknown_routes_and_methods_are_errors_in_the_same_shape(http):
    error = http.post("/v1/v1/messages").json()["error"]
    assert error["code"] == 404 and "POST /v1/messages, " in error["message"]
    assert http.post("/llm/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert http.get("/v1/completions").json()["error"]["code"] == 405


@pytest.mark.parametrize("rank", ["2", "-1", "one"])
def test_a_request_may_name_only_a_replica_that_there_is(rank):
    assert _pinned_replica(SimpleNamespace(headers={"X-data-parallel-rank": "1"}), 2) == 1
    with pytest.raises(RequestError, match="from 0 to 1"):
        _pinned_replica(SimpleNamespace(headers={"X-data-parallel-rank": rank}), 2)


@pytest.mark.parametrize("rank", ["0", "1", "one"])
def test_a_server_of_one_replica_takes_any_rank(http, rank):
    body, headers = {"prompt": "x", "max_tokens": 1, "stream": True}, {"X-data-parallel-rank": rank}
    assert http.post("/v1/completions", json=body, headers=headers).status_code == 200


def test_a_forced_call_is_read_on_the_responses_and_messages_routes(http):
    schema = {"properties": {"on": {"const": 1}}, "required": ["on"], "additionalProperties": False}
    tool = {"type": "function", "name": "f", "parameters": schema}
    body = {"input": "Hi", "tools": [tool], "tool_choice": {"type": "function", "name": "f"}}
    (item,) = http.post("/v1/responses", json=body).json()["output"]
    assert (item["name"], json.loads(item["arguments"])) == ("f", {"on": 1})
    body = {"messages": HI, "max_tokens": 99, "tools": [{"name": "f", "input_schema": schema}]}
    body["tool_choice"] = {"type": "tool", "name": "f"}
    message = http.post("/v1/messages", json=body).json()
    assert (message["content"][0]["input"], message["stop_reason"]) == ({"on": 1}, "tool_use")


def test_only_probes_and_metrics_need_no_key(server, http):
    paths = [*http.get("/openapi.json").json()["paths"], "/openapi.json", "/health/", "/llmhealth"]
    with httpx.Client(base_url=server.url, timeout=60) as stranger:
        for prefix in ("", "/llm"):
            unlocked = {path for path in paths if stranger.get(prefix + path).status_code != 401}
            assert unlocked == {"/health", "/metrics", "/ping"}
        for wrong in (b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"Bearer \xff"):
            assert stranger.get("/version", headers={"Authorization": wrong}).status_code == 401
    assert http.get("/version").json() == http.get("/llm/version").json() == {"version": "1.1.0"}


@pytest.mark.parametrize(("origin", "allowed"), [("app", True), ("other", False)])
def test_cors_admits_only_the_named_origins(server, origin, allowed):
    headers = {"Origin": f"https://{origin}.example", "Access-Control-Request-Method": "POST"}
    response = httpx.options(f"{server.url}/v1/completions", headers=headers, timeout=60)
    assert ("access-control-allow-origin" in response.headers) == allowed


def test_tokenize_gives_the_ids_that_generation_uses(http, tiny_llm):
    one = SamplingParams(max_tokens=1)
    chat = http.post("/tokenize", json={"messages": HI}).json()
    assert chat["tokens"] == tiny_llm.chat(HI, one)[0].prompt_token_ids
    text = http.post("/tokenize", json={"prompt": "aé", "return_token_strs": True}).json()
    assert text == {
        "count": 4,
        "max_model_len": 512,
        "tokens": tiny_llm.generate("aé", one)[0].prompt_token_ids,
        "token_strs": ["<s>", "a", "Ã", "©"],
    }
    assert http.post("/detokenize", json={"tokens": text["tokens"]}).json() == {"prompt": "<s>aé"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "x", "messages": HI}),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}),
        ("/tokenize", {"messages": HI, "documents": [{"text": "x"}]}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [2**40]}),
    ],
)
def test_bad_input_to_the_tokenizer_is_a_400(http, path, body):
    assert http.post(path, json=body).status_code == 400


def test_usage_can_come_with_every_chunk(client):
    *chunks, last = client.completions.create(
        model="tiny",
        prompt="abc",
        max_tokens=3,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body={"ignore_eos": True},
    )
    assert [chunk.usage.total_tokens for chunk in (*chunks, last)] == [5, 6, 7, 7]


def test_metrics_count_what_was_served(server, http):
    gains = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
    }
    before = {name: server.metric(name) for name in gains}
    for stream in (False, True):
        body = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True, "stream": stream}
        http.post("/v1/completions", json=body).raise_for_status()
    assert {name: server.metric(name) - before[name] for name in gains} == gains
    assert 'vllm:num_requests_waiting{model_name="tiny"} 0.0' in http.get("/metrics").text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", LONG)
def test_hanging_up_ends_the_request_and_frees_its_blocks(server, path, stream):
    finished = server.metric("request_success_total")
    body = json.dumps({**LONG[path], "stream": stream})
    address = urlsplit(server.url)
    with server.frozen_worker(), socket.create_connection((address.hostname, address.port)) as tcp:
        tcp.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: server.metric("num_requests_running") == 1)
        assert server.metric("kv_cache_usage_perc") > 0
        tcp.close()
        assert server.health() == 200
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert server.metric("num_requests_running") == 0
    assert server.metric("request_success_total") == finished


def test_a_full_queue_is_a_429_before_the_prompt_is_looked_at(server, http):
    with ThreadPoolExecutor(1) as pool:
        with server.frozen_worker():
            many = pool.submit(http.post, "/v1/completions", json={"prompt": ["x"] * 24})
            wait_until(lambda: server.metric("num_requests_running") == 24)
            for path in LONG:
                refused = http.post(path, json={})
                assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert http.get("/v1/models").status_code == server.health() == 200
        assert len(many.result().json()["choices"]) == 24
    assert http.post("/v1/completions", json={"prompt": "x"}).status_code == 200


def test_the_log_has_a_line_a_request_and_no_prompt(server, http):
    http.post("/v1/completions?q=private", json={"prompt": "private", "max_tokens": 1})
    http.get("/a%0Ab")
    wait_until(lambda: "127.0.0.1 GET /a%0Ab 404" in server.log.read_text())
    log = server.log.read_text()
    assert "POST /v1/completions 200" in log
    assert not any(word in log for word in ("private", server.key, "Traceback"))


def test_choices_count_against_the_queue_before_any_is_made(server, http):
    def post(_):
        return http.post("/v1/completions", json={"prompt": ["x"] * 5, "n": 2}).status_code

    with ThreadPoolExecutor(6) as pool:
        with server.frozen_worker():
            asked = [pool.submit(post, number) for number in range(6)]
            wait_until(lambda: sum(answer.done() for answer in asked) == 4, 30)
        assert sorted(answer.result() for answer in asked) == [200] * 2 + [429] * 4
    assert post(0) == 200


def test_a_large_answer_is_sent_in_parts_and_equals_the_stream(http):
    body = {"messages": HI, "n": 8, "seed": 1, "max_tokens": 120, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    whole = http.post("/v1/chat/completions", json=body)
    assert whole.headers["transfer-encoding"] == "chunked"
    events = http.post("/v1/chat/completions", json={**body, "stream": True}).text.split("\n\n")
    streamed = [[] for _ in range(8)]
    for event in events[:-2]:
        (choice,) = json.loads(event.removeprefix("data: "))["choices"]
        streamed[choice["index"]] += (choice["logprobs"] or {}).get("content", [])
    for choice, expected in zip(whole.json()["choices"], streamed, strict=True):
        found = choice["logprobs"]["content"]
        assert [(t["bytes"], len(t["top_logprobs"])) for t in found] == [
            (t["bytes"], 20) for t in expected
        ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_has_a_row_for_each_token(http, stream):
    body = {"prompt": "x" * 400, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": stream}
    text = http.post("/v1/completions", json=body).text.removeprefix("data: ")
    table = json.loads(text.partition("\n")[0])["choices"][0]["logprobs"]
    assert {len(column) for column in table.values()} == {401}
    assert table["text_offset"] == [0, *range(400)]
