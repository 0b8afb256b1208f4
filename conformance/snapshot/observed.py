"""The public surface that only a run shows: the fields of responses, and the exit statuses."""

import io
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from engine import cli
from engine_conformance import _cli as kit_cli

sys.path.append(str(Path(__file__).parents[2] / "core/tests"))
from support.models import save_tiny_model
from support.pooling import save_embedder, save_pooling_model
from support.servers import running_server

Json = dict[str, Any]
Call = tuple[str, Json | None]
"""A route, and the body to post to it. None is a GET."""

_SETTINGS = ["--platform=cpu", "--dtype=float32", "--kv-cache-memory-bytes=1M"]
_SERVER = [*_SETTINGS, "--served-model-name=tiny", "--distributed-executor-backend=uni"]
_PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
# So that a random model reasons when it is asked to.
_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson if tools }}"
_HELLO = [{"role": "user", "content": "Hello"}]
_THINK = [{"role": "user", "content": "<think>"}]
_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
_FUNCTION = {"name": "f", "parameters": _SCHEMA}
_JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


@cache
def observed() -> dict[str, Json]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        decoder = save_tiny_model(Path(folder, "decoder"))
        calls = [*_completion_calls(), *_responses_and_messages_calls(), *_OTHER_CALLS]
        return {
            **_served(decoder, calls, *_PARSERS, f"--chat-template={_TEMPLATE}"),
            **_served(save_embedder(Path(folder, "embedder")), _EMBEDDER_CALLS),
            **_served(save_pooling_model(Path(folder, "reranker"), labels=1), _RERANKER_CALLS),
            **dict(_commands(decoder)),
        }


def _completion_calls() -> list[Call]:
    short = {"temperature": 0, "max_tokens": 4}
    tool = {"type": "function", "function": _FUNCTION}
    forced = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    calls: list[tuple[str, Json]] = [
        ("/v1/completions", {"prompt": "Hello", **short}),
        ("/v1/completions", {"prompt": "Hello", "logprobs": 1, "echo": True, **short}),
        ("/v1/completions", {"prompt": "Hello", "prompt_logprobs": 1, **short}),
        ("/v1/chat/completions", {"messages": _HELLO, **short}),
        ("/v1/chat/completions", {"messages": _THINK, **short}),
        ("/v1/chat/completions", {"messages": _HELLO, "logprobs": True, "top_logprobs": 1} | short),
        ("/v1/chat/completions", {"messages": _HELLO, "temperature": 0, **forced}),
    ]
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return [
        *calls,
        *((route, body | stream) for route, body in calls if "prompt_logprobs" not in body),
        ("/v1/completions", {"prompt": "Hello", "temperature": -1}),
        ("/v1/completions", {"prompt": "Hello", "model": "another"}),
    ]


def _responses_and_messages_calls() -> list[Call]:
    responses = {"temperature": 0, "max_output_tokens": 16}
    function = {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": "required"}
    messages = {"temperature": 0, "max_tokens": 16}
    tool = {"tools": [{"name": "f", "input_schema": _SCHEMA}], "max_tokens": 200}
    tool["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    calls: list[tuple[str, Json]] = [
        ("/v1/responses", {"input": _HELLO, **responses}),
        ("/v1/responses", {"input": _THINK, **responses}),
        (
            "/v1/responses",
            {"input": "Hi", "temperature": 0, "parallel_tool_calls": False} | function,
        ),
        ("/v1/messages", {"messages": _HELLO, **messages}),
        ("/v1/messages", {"messages": _THINK, **messages}),
        ("/v1/messages", {"messages": _HELLO, **messages, **tool}),
    ]
    return [
        *calls,
        *((route, body | {"stream": True}) for route, body in calls),
        ("/v1/messages", {"messages": _HELLO, "max_tokens": -1}),
        ("/v1/messages/count_tokens", {"messages": _HELLO}),
    ]


_OTHER_CALLS: list[Call] = [
    ("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
    ("/detokenize", {"tokens": [1]}),
    ("/v1/models", None),
    ("/v1/models/tiny", None),
    ("/load", None),
    ("/version", None),
]
_EMBEDDER_CALLS: list[Call] = [
    ("/v1/embeddings", {"input": "a"}),
    ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}),
]
_RERANKER_CALLS: list[Call] = [
    ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ("/score", {"text_1": "a", "text_2": "b"}),
    ("/classify", {"input": "a"}),
]


def _served(model: str, calls: list[Call], *flags: str) -> dict[str, Json]:
    bodies: defaultdict[str, list[Any]] = defaultdict(list)
    with running_server(model, *_SERVER, *flags) as server, server.http() as http:
        for route, body in calls:
            reply = (
                http.get(route) if body is None else http.post(route, json={"model": "tiny"} | body)
            )
            name = f"response {route} {reply.status_code}"
            if not reply.headers["content-type"].startswith("text/event-stream"):
                bodies[name].append(reply.json())
                continue
            for line in reply.text.splitlines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    bodies[f"{name} stream {event.get('type', 'chunk')}"].append(event)
    entries = dict(entry for name in bodies for entry in _fields(name, bodies[name]))
    return entries | {"exit status of engine serve on SIGTERM": {"status": server.process.wait()}}


def _commands(model: str) -> Iterator[tuple[str, Json]]:
    good = json.dumps({"id": "a", "prompt": "Hello", "max_tokens": 2})
    Path("good.jsonl").write_text(good)
    Path("bad.jsonl").write_text('{"id": "b", "prompt": "Hello", "temperature": -1}')
    batch = ["generate", model, *_SETTINGS]
    runs = {
        "engine --version": ["--version"],
        "engine with an unknown flag": ["doctor", "--unknown"],
        "engine doctor with a platform": ["doctor", "--platform=cpu"],
        "engine doctor with no platform": ["doctor", "--platform=absent"],
        "engine serve that cannot start": ["serve", model, "--platform=absent", "--port=0"],
        "engine generate": [*batch, "--input=good.jsonl", "--output=good.out.jsonl"],
        "engine generate with a bad line": [*batch, "--input=bad.jsonl", "--output=bad.out.jsonl"],
        "engine-conformance new": ["new", "acme"],
        "engine-conformance with a wrong call": ["check", "absent"],
        "engine-conformance with no device": ["check", "engine-acme", "--tier=device"],
    }
    for name, arguments in runs.items():
        main = kit_cli.main if name.startswith("engine-conformance") else cli.main
        status: object
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        yield f"exit status of {name}", {"status": status}
    results = [json.loads(Path(f"{name}.out.jsonl").read_text()) for name in ("good", "bad")]
    yield from _fields("batch result", results)


def _fields(name: str, bodies: list[Any]) -> Iterator[tuple[str, Json]]:
    """Each key, with the JSON types that it had. An item of a list stands for all of them."""
    types: defaultdict[str, set[str]] = defaultdict(set)

    def walk(path: str, value: Any) -> None:
        types[path].add(_JSON_TYPES[type(value)])
        if isinstance(value, list):
            for item in value:
                walk(f"{path}[]", item)
        elif isinstance(value, dict):
            for key, item in value.items():
                by_token = key.isdigit() or path.endswith("choices[].logprobs.top_logprobs[]")
                walk(f"{path}.{'TOKEN' if by_token else key}", item)

    for body in bodies:
        walk(name, body)
    return ((path, {"types": sorted(found)}) for path, found in types.items())
