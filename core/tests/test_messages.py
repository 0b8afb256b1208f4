"""`/v1/messages` on a scripted model. `./dev clients` checks it against the SDK's own types."""

import random

import pytest

from engine.server.api.messages.body import MessagesBody

from support.apis import CONTEXT, FAULT, KEY, call, damaged, message_of, named_events, script
from support.mock_model import mock_app

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with mock_app(tmp_path_factory.mktemp("mock")) as app:
        yield app


@pytest.fixture(scope="module")
def http(app):
    return app[0]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words):
    return {"type": "text", "text": words}


def post(http, *turns, headers=None, **fields):
    body = {"model": "mock", "max_tokens": 32000, "messages": [user(script(*turns))], **fields}
    return http.post("/v1/messages?beta=true", json=body, headers=headers)


def ask(http, *turns, **fields):
    """The streamed message, once the whole one has said the same."""
    streamed = message_of(post(http, *turns, **fields, stream=True).text)
    assert said(post(http, *turns, **fields).json()) == said(streamed)
    return streamed


def said(message):
    blocks = [block | {"id": None} for block in message["content"]]
    return blocks, message["stop_reason"], message["stop_sequence"]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_an_agents_turn_comes_back_as_the_prefix_of_the_next(http, display):
    def fields(turn):
        billing = text(f"x-anthropic-billing-header: cc_version=2; cch={turn};")
        thinking = {"type": "adaptive", "display": display}
        return {"system": [billing, text(display)], "tools": [WEATHER], "thinking": thinking}

    first = "<think>Ask.</think>Wait." + call("weather", city="Köln")
    messages = [user(script(first, "Rain.")), {"role": "system", "content": "It is noon."}]
    answer = ask(http, messages=messages, **fields(1))
    thought, words, use = answer["content"]
    assert thought["thinking"] == ("Ask." if display == "summarized" else "")
    assert thought["signature"] and words == text("Wait.")
    assert (use["name"], use["input"]) == ("weather", {"city": "Köln"})
    assert answer["stop_reason"] == "tool_use"

    result = {"type": "tool_result", "tool_use_id": use["id"], "content": [text("wet")]}
    messages += [assistant(answer["content"]), user([result]), {"role": "system", "content": "1"}]
    second = ask(http, messages=messages, **fields(2))
    assert (second["content"], second["stop_reason"]) == ([text("Rain.")], "end_turn")
    usage = second["usage"]
    assert usage["cache_read_input_tokens"] == (sum(answer["usage"].values()) - 1) // 16 * 16
    count = http.post("/v1/messages/count_tokens", json={"messages": messages, **fields(3)})
    assert count.json() == {
        "input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]
    }


@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({"stop_sequences": ["ee"]}, "thr", "stop_sequence", "ee"),
        ({"max_tokens": 2}, "th", "max_tokens", None),
        ({"system": "x" * (CONTEXT - 38)}, "thre", "model_context_window_exceeded", None),
        ({"messages": [user(script("three")), assistant("th")]}, "ree", "end_turn", None),
        ({"messages": [user(script("three")), assistant("")]}, "three", "end_turn", None),
    ],
    ids=["stop", "max_tokens", "context", "prefill", "empty prefill"],
)
def test_where_an_answer_begins_and_ends(http, fields, words, reason, sequence):
    answer = ask(http, "three", **fields)
    assert answer["content"] == [text(words)]
    assert (answer["stop_reason"], answer["stop_sequence"]) == (reason, sequence)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [('{"city": "Ro', "max_tokens"), ('{"city": NaN}', "end_turn"), ('{"a": 1e999}', "end_turn")],
)
def test_arguments_that_are_no_json_are_not_offered_as_a_call(http, arguments, reason):
    turn = '<tool_call>{"name": "weather", "arguments": ' + arguments
    answer = post(http, turn, tools=[WEATHER]).json()
    assert answer["content"][0]["input"] == {"INVALID_JSON": arguments}
    assert answer["stop_reason"] == reason


def test_what_is_accepted_and_has_no_effect_is_told(http):
    thinking, edits = {"type": "enabled", "budget_tokens": 1024}, {"edits": [{"type": "a"}]}
    warnings = ask(http, "a", thinking=thinking, context_management=edits)["warnings"]
    assert [line.split()[0] for line in warnings] == [
        "thinking.budget_tokens",
        "context_management",
    ]


def test_fields_and_blocks_reach_the_chat_request(app):
    def as_chat(**fields):
        body = MessagesBody(**{"max_tokens": 5, "messages": [user("a")], **fields})
        return body.as_chat(app[1].intake.tokenizer, body.max_tokens)

    chat = as_chat(
        top_k=4,
        tools=[WEATHER | {"strict": True}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
    )
    assert (chat.top_k, chat.tool_choice, chat.parallel_tool_calls) == (4, "required", False)
    assert (chat.reasoning_effort, chat.chat_template_kwargs) == ("low", {"enable_thinking": True})
    assert (chat.tools[0].function.parameters, chat.tools[0].function.strict) == (CITY, True)
    assert chat.response_format.json_schema.definition == CITY
    assert as_chat(thinking={"type": "disabled"}).reasoning_effort == "none"
    named = as_chat(tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"})
    assert named.tool_choice.function.name == "weather"

    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No.", "is_error": True}
    hidden = {"type": "redacted_thinking", "data": "x"}
    *_, told, asked = as_chat(
        messages=[assistant([hidden, use]), user([result, text("b")])]
    ).messages
    assert (told["role"], told["name"], told["content"]) == ("tool", "weather", ["Error:", "No."])
    assert asked == user([text("b")])


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"headers": {"x-api-key": "wrong"}}, 401, "authentication_error", "X-Api-Key"),
        ({"headers": {"content-type": "text/plain"}}, 415, "invalid_request_error", "JSON"),
        ({"headers": {"content-length": "9" * 12}}, 413, "request_too_large", "bytes"),
        ({"model": "huge"}, 404, "not_found_error", "Use 'mock'"),
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens: Field required"),
        ({"system": "x" * CONTEXT}, 400, "invalid_request_error", "prompt is too long"),
        ({"messages": [user([IMAGE])]}, 400, "invalid_request_error", "no vision tower"),
        ({"messages": [user([{"type": "tool_use"}])]}, 400, "invalid_request_error", "0.content.0"),
        ({"tools": [{"type": "web_search_20250305"}]}, 400, "invalid_request_error", "web_search"),
        ({"tool_choice": {"type": "tool"}}, 400, "invalid_request_error", "tool_choice"),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "mcp_servers is not implemented"),
        ({"messages": [user(script(FAULT))]}, 500, "api_error", "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_are_in_anthropics_shape(http, fields, status, kind, words):
    response = post(http, "a", **fields)
    error = response.json()["error"]
    assert (response.status_code, response.json()["type"], error["type"]) == (status, "error", kind)
    assert words in error["message"]


def test_a_thread_is_refused_with_the_code_on_which_the_sdk_goes_on_without(http):
    error = post(http, "a", thread={"type": "create"}).json()["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_a_failure_in_a_stream_is_an_error_event(http):
    *_, delta, last = named_events(post(http, f"a{FAULT}", stream=True).text)
    assert (delta["delta"]["text"], last["error"]["type"]) == ("a", "api_error")


def test_either_header_may_have_the_key(http):
    for bearer, key in ((KEY, "placeholder"), ("placeholder", KEY)):
        headers = {"Authorization": f"Bearer {bearer}", "x-api-key": key}
        assert post(http, "a", headers=headers).status_code == 200


def test_tokens_are_counted_past_the_context(http):
    count = http.post("/v1/messages/count_tokens", json={"messages": [user("x" * CONTEXT)]})
    assert count.json() == {"input_tokens": CONTEXT + len("[user][assistant]")}


def test_no_damaged_block_gets_a_5xx(http):
    found = {"type": "tool_reference", "tool_name": "f"}
    messages = [
        user([text("a")]),
        assistant([{"type": "thinking", "thinking": "", "signature": "engine:é"}]),
        assistant([{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]),
        user([{"type": "tool_result", "tool_use_id": "1", "content": [found], "is_error": False}]),
        {"role": "system", "content": [text("b")]},
        assistant([text("c")]),
    ]
    rng = random.Random(0)
    asked = (post(http, messages=damaged(messages, rng), max_tokens=1) for _ in range(100))
    assert {response.status_code for response in asked} == {200, 400}
