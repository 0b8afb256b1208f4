"""What a request's fields mean, over HTTP, with a model that says what it is told to."""

import json
import os

import httpx
import pytest

from support.models import CHAT_TEMPLATE
from support.plugins import cpu_variant, install_plugin
from support.servers import running_server

# It repeats what stands between the prompt's first two tildes (token 93), and then ends (257).
# With no tildes it is the random model.
ECHO_PLATFORM = """
def capabilities(self, *given):
    return replace(super().capabilities(*given), features=frozenset())

def create_worker(self, config):
    worker = super().create_worker(config)
    forward, sample, script = worker.forward, worker.sample, []

    def noting(batch):
        if not batch.past_lens[0]:
            marks = (batch.token_ids == 93).nonzero()[0]
            script[:] = [*batch.token_ids[marks[0] + 1 : marks[1]], 257] if len(marks) else []
        forward(batch)

    def reciting(sampling):
        if script:
            sampling.forced_ids[-1] = script.pop(0)
        return sample(sampling)

    worker.forward, worker.sample = noting, reciting
    return worker
"""
TEMPLATE = CHAT_TEMPLATE + (
    "{% if reasoning_effort %}{{ reasoning_effort }} {{ enable_thinking }} "
    "{{ tools | tojson }}{% endif %}"
)
UNIT = {"properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
UNIT |= {"additionalProperties": False, "$defs": {"unit": {"enum": ["C", "F"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": UNIT}},
    {"type": "function", "function": {"name": "time"}},
]
VALID_CALLS = [("weather", {"unit": "C"}), ("weather", {"unit": "F"}), ("time", {})]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    install_plugin(folder, "echo", cpu_variant(ECHO_PLATFORM))
    flags = "--platform echo --served-model-name tiny --no-enable-prefix-caching "
    flags += "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    (folder / "t.jinja").write_text(TEMPLATE)
    flags += f" --chat-template {folder / 't.jinja'}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with running_server(tiny_model, *flags.split()) as server:
            yield server


def ask(server, text="Hi", **fields):
    """The choice of a whole answer, after checking that the streamed one adds up to the same."""
    completions = server.client().chat.completions
    request = {"model": "tiny", "messages": [{"role": "user", "content": text}], "seed": 1}
    whole = completions.create(**request | fields).choices[0]
    content, reasoning, calls = "", "", {}
    for chunk in completions.create(**request | fields, stream=True):
        delta = chunk.choices[0].delta
        content += delta.content or ""
        reasoning += getattr(delta, "reasoning", "")
        for call in delta.tool_calls or ():
            assert bool(call.id) == bool(call.function.name) == (call.index not in calls)
            calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
    message = whole.message
    assert (content, reasoning) == (message.content or "", getattr(message, "reasoning", ""))
    assert [*calls.values()] == [
        [c.function.name, c.function.arguments] for c in message.tool_calls or ()
    ]
    assert chunk.choices[0].finish_reason == whole.finish_reason
    return whole


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def test_reasoning_and_calls_are_split_from_the_content(server):
    call = '<tool_call>{"name": "weather", "arguments": {"unit": "C"}}</tool_call>'
    choice = ask(server, f"~<think>hm</think>Wait. {call}{call}~", tools=TOOLS)
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", "Wait.")
    assert (calls_of(choice), choice.finish_reason) == ([VALID_CALLS[0]] * 2, "tool_calls")
    assert (
        len(calls_of(ask(server, f"~{call}{call}~", tools=TOOLS, parallel_tool_calls=False))) == 1
    )
    assert ask(server, f"~{call}~", tools=TOOLS, tool_choice="none").message.content == call


@pytest.mark.parametrize("seed", range(3))
def test_a_required_call_fits_its_tool(server, seed):
    choice = ask(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=seed)
    assert calls_of(choice) in [[call] for call in VALID_CALLS]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_a_named_tool_is_called(server):
    choice = ask(
        server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}
    )
    assert calls_of(choice)[0] in VALID_CALLS[:2]


def test_a_response_format_is_followed(server):
    schema = {"name": "unit", "schema": {"type": "object", **UNIT}}
    choice = ask(server, response_format={"type": "json_schema", "json_schema": schema})
    assert json.loads(choice.message.content) in ({"unit": "C"}, {"unit": "F"})
    assert ask(server, extra_body={"guided_choice": ["yes"]}).message.content == "yes"


def test_a_stop_string_and_a_character_that_span_tokens(server):
    choice = ask(server, "~日本 STO STOP more~", stop="STOP", logprobs=True)
    assert (choice.message.content, choice.finish_reason) == ("日本 STO ", "stop")
    tokens = choice.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "日本 STO STOP"
    assert tokens[0].token == r"bytes:\xe6"


def test_scores_are_taken_before_filtering(server):
    def scores(**fields):
        body = {"prompt": [[5, 6, 7]], "echo": True, "logprobs": 1, "max_tokens": 0, **fields}
        return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["choices"][
            0
        ]

    assert scores()["logprobs"] == scores(top_k=1, temperature=0.1)["logprobs"]
    entries = scores(prompt_logprobs=1)["prompt_logprobs"]
    assert [entry and entry["6" if "6" in entry else "7"]["logprob"] for entry in entries[:2]] == (
        scores()["logprobs"]["token_logprobs"][:2]
    )


def test_offsets_point_into_the_echoed_text(server):
    body = {"prompt": "Hé!", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hé!", [0, 0, 1, 1, 2])


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"reasoning_effort": "low"}, "low True"),
        ({"reasoning_effort": "none"}, "none False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "low 0"),
    ],
)
def test_chat_and_tokenize_give_the_template_the_same(server, fields, shown):
    tools = [{"function": {"name": "time", "description": None}}]
    body = {"messages": [{"role": "user", "content": "~a~"}], "tools": tools, **fields}
    with server.http() as http:
        chat = http.post("/v1/chat/completions", json={**body, "return_token_ids": True}).json()
        tokens = http.post("/tokenize", json=body).json()["tokens"]
        prompt = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert tokens == chat["prompt_token_ids"]
    assert prompt.endswith(shown + ' [{"type": "function", "function": {"name": "time"}}]')


def test_the_first_chunk_has_the_prompts_token_ids(server):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "~ab~"}]}
    request["extra_body"] = {"return_token_ids": True}
    create = server.client().chat.completions.create
    first, *rest = create(**request, stream=True)
    assert first.prompt_token_ids == create(**request).prompt_token_ids
    assert rest and not any(hasattr(chunk, "prompt_token_ids") for chunk in rest)


def test_nulls_and_unknown_fields_are_tolerated(server):
    fields = {"stop": None, "tools": None, "best_of": 1, "user": "me", "fancy": 1, "max_tokens": 1}
    fields["spaces_between_special_tokens"] = False  # No special token is shown.
    body = {"messages": [{"role": "user", "content": "~a~"}], **fields}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)
    assert response.json()["choices"][0]["message"]["content"] == "a"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_beam_search": True}, "use_beam_search is not implemented"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, "truncation_side"),
        ({"best_of": 3}, "best_of"),
        ({"echo": True}, "echo is not implemented"),
        ({"chat_template": "{{ 1 }}"}, "cannot bring a chat_template"),
        ({"documents": [{"text": "x"}]}, "documents is not implemented"),
        (
            {"skip_special_tokens": False, "spaces_between_special_tokens": False},
            "spaces_between_special_tokens",
        ),
        ({"n": 10**6}, "limit of 128"),
        ({"stop": ["x"] * 200}, "limit of 128"),
        ({"logprobs": True, "top_logprobs": 21}, "--max-logprobs"),
        ({"logit_bias": {"9999": 1}}, "no token id"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "at least one of tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "names 'x'"),
        ({"structured_outputs": {"regex": "("}}, "cannot be followed"),
        ({"structured_outputs": {"structural_tag": "x"}}, "not implemented"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "must be text"),
        ({"messages": [{"role": "user", "content": "x" * 40_000}]}, "characters"),
    ],
)
def test_a_refusal_names_the_field(server, fields, message):
    body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)
    assert response.status_code == 400 and message in response.json()["error"]["message"]
