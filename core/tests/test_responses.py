"""`/v1/responses` on a scripted model. `openai`'s types validate every body and event."""

import json
import random

import openai
import pytest
from openai.types.responses import Response

from engine.server.api.responses.body import ResponsesBody
from engine.server.api.responses.custom_input import InputReader

from support.apis import CONTEXT, FAULT, KEY, call, damaged, named_events, response_of, script
from support.mock_model import mock_app

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)*/'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
MAPS = {"type": "namespace", "name": "maps", "description": "Places.", "tools": [WEATHER]}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with mock_app(tmp_path_factory.mktemp("mock")) as app:
        yield app


@pytest.fixture(scope="module")
def http(app):
    return app[0]


@pytest.fixture(scope="module")
def as_chat(app):
    def translate(**fields):
        body = ResponsesBody(**{"input": "Hi", **fields})
        return body.as_chat(app[1].intake.tokenizer, body.tool_set())

    return translate


def ask(http, **body):
    """The streamed response, once the whole one has said the same."""
    streamed = response_of(http.post("/v1/responses", json=body | {"stream": True}).text)
    whole = http.post("/v1/responses", json=body)
    Response.model_validate_json(whole.text, strict=True)
    assert (said(whole.json()), whole.json()["status"]) == (said(streamed), streamed["status"])
    return streamed


def said(response):
    def text(item):
        if "content" in item:
            return item["content"][0]["text"]
        return item.get("namespace"), item["name"], item.get("arguments", item.get("input"))

    return [(item["type"], text(item)) for item in response["output"]]


def user(text):
    return {"role": "user", "content": text}


def test_reasoning_text_and_calls_are_items_in_order(http):
    calls = call("weather", city="Köln") + call("weather", city="Oslo")
    text = f"<think>Hm</think>Wait.{calls}Done."
    response = ask(http, input=script(text), tools=[WEATHER], metadata={"a": "b"})
    assert said(response) == [
        ("reasoning", "Hm"),
        ("message", "Wait."),
        ("function_call", (None, "weather", '{"city": "Köln"}')),
        ("function_call", (None, "weather", '{"city": "Oslo"}')),
        ("message", "\nDone."),
    ]
    usage = response["usage"]
    assert usage["output_tokens"] == len(text.encode()) + 1
    assert usage["output_tokens_details"] == {"reasoning_tokens": len("<think>Hm")}
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    assert (response["tools"], response["metadata"]) == ([WEATHER], {"a": "b"})


def test_the_sdks_stream_helper_parses_a_typed_answer(http):
    class Place(openai.BaseModel):
        city: str

    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, http_client=http)
    asked = {"model": "mock", "input": script('{"city": "Rome"}'), "text_format": Place}
    with client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed.city == "Rome"


def test_a_turn_like_codexs_comes_back_as_the_prefix_of_the_next(http):
    patch = '*** Begin\n+print("é\\n")\n'
    first = "<think>Two.</think>" + call("apply_patch", input=patch) + call("maps__weather")
    body = {
        "instructions": "Be brief.",
        "input": [
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "A"}],
            },
            user(script(first, "Fixed.")),
        ],
        "tools": [PATCH, MAPS, {"type": "web_search", "external_web_access": False}],
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "one",
        "client_metadata": {"a": "b"},
    }
    response = ask(http, **body)
    assert said(response)[1:] == [
        ("custom_tool_call", (None, "apply_patch", patch)),
        ("function_call", ("maps", "weather", "{}")),
    ]
    assert response["warnings"] == [
        "This server has no web_search tool, so none was offered.",
        "The grammar of apply_patch is shown to the model, not enforced.",
    ]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"}
        for item in response["output"][1:]
    ]
    body["input"] += [*response["output"], *results, {"role": "developer", "content": "Hurry."}]
    second = ask(http, **body | {"prompt_cache_key": "two"})
    assert said(second) == [("message", "Fixed.")]
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached == (response["usage"]["total_tokens"] - 1) // 16 * 16


def test_an_answer_that_is_cut_short_is_incomplete(http):
    text = "So" + call("weather", city="Rome")
    response = ask(http, input=script(text), tools=[WEATHER], max_output_tokens=len(text) - 18)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_an_incomplete_last_message_is_continued(http):
    begun = {"role": "assistant", "content": "One, ", "status": "incomplete"}
    assert said(ask(http, input=[user(script("One, two")), begun])) == [("message", "two")]


def test_a_failure_is_the_streams_last_event_or_a_500(http):
    body = {"input": script(f"<think>a</think>b{FAULT}")}
    response = response_of(http.post("/v1/responses", json=body | {"stream": True}).text)
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
    assert "NaN" in response["error"]["message"] and said(response) == [("reasoning", "a")]
    assert http.post("/v1/responses", json=body).json()["error"]["code"] == 500


def test_a_custom_tools_input_is_streamed(http):
    body = {"input": script(call("apply_patch", input="a\nb")), "tools": [PATCH], "stream": True}
    events = named_events(http.post("/v1/responses", json=body).text)
    assert [event["delta"] for event in events if "delta" in event] == ["a", "\n", "b"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'é😀"\\u0041\n', "more": "x"}), 'é😀"\\u0041\n'),
        ('{ "input" : "raw\nline"}', "raw\nline"),
        ('{"input": "\\d+ and \\ud83d alone"}', "\\d+ and \\ud83d alone"),
        ('{"input": "a\\q"}', "a\\q"),
        ('{"patch": "other name"}', "other name"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "cut sh', "cut sh"),
    ],
)
def test_a_custom_tools_input_does_not_depend_on_the_pieces(arguments, text):
    for size in range(1, len(arguments) + 1):
        reader = InputReader()
        pieces = [reader.push(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        assert "".join(pieces) + reader.flush() == text


def test_fields_reach_the_chat_request(as_chat):
    chat = as_chat(
        max_output_tokens=9,
        temperature=0,
        seed=3,
        cache_salt="s",
        truncation="auto",
        reasoning={"effort": "low", "summary": "auto"},
        parallel_tool_calls=False,
        text={"format": {"type": "json_schema", "name": "a", "schema": CITY, "strict": True}},
    )
    assert (chat.max_tokens, chat.temperature, chat.seed, chat.cache_salt) == (9, 0, 3, "s")
    assert (chat.reasoning_effort, chat.parallel_tool_calls) == ("low", False)
    assert chat.truncate_prompt_tokens == -1
    assert chat.response_format.json_schema.model_dump() == {"definition": CITY, "strict": True}


def test_tools_become_functions(as_chat):
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    fields = {"tools": [PATCH, MAPS], "input": [added, user("Hi")]}
    patch, inner, outer = (tool.function for tool in as_chat(**fields).tools)
    assert GRAMMAR["definition"] in patch.parameters["properties"]["input"]["description"]
    assert (inner.name, inner.description, outer.parameters) == ("maps__weather", "Places.", CITY)
    named = {"type": "function", "name": "weather", "namespace": "maps"}
    assert as_chat(**fields, tool_choice=named).tool_choice.function.name == "maps__weather"
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    chat = as_chat(**fields, tool_choice=allowed)
    assert (chat.tool_choice, [tool.function for tool in chat.tools]) == ("required", [inner])


LOOP = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
LATE = "{% for m in messages[1:] if m.role == 'system' %}"


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (LOOP, "[user]c[system]d[user]e"),
        (LATE + "{{ raise_exception('First only.') }}{% endfor %}" + LOOP, "[user]c\nd\ne"),
        (LOOP.replace("%}[", "if m.role != 'system' or m == messages[0] %}["), "[user]c\nd\ne"),
        (LOOP.replace("messages", "messages | sort(attribute='role')"), "[user]c\nd\ne"),
    ],
    ids=["keeps", "refuses", "drops", "moves"],
)
def test_a_late_developer_message_stays_in_place(app, as_chat, monkeypatch, template, ending):
    tokenizer = app[1].intake.tokenizer
    monkeypatch.setattr(tokenizer.pretrained, "chat_template", template)
    first, late = ({"role": "developer", "content": text} for text in "bd")
    chat = as_chat(instructions="a", input=[first, user("c"), late, user("e")])
    assert chat.render(tokenizer, chat.messages) == "[system]a\nb" + ending


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not implemented"),
        ({"background": True}, "background is not implemented"),
        ({"conversation": "conv_1"}, "conversation is not implemented"),
        ({"prompt": {"id": "p"}}, "prompt is not implemented"),
        ({"include": ["message.output_text.logprobs"]}, "Logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "one answer"),
        ({"use_beam_search": True}, "use_beam_search is not implemented"),
        ({"seed": "x"}, "seed: Input should be"),
        ({"input": []}, "0 messages"),
        ({"input": [{"id": "msg_1"}]}, "input.0: Items of type 'item_reference'"),
        ({"input": [user("a"), {"type": "function_call"}]}, "input.1: An item of type function_"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "no vision tower"),
        ({"input": "x" * CONTEXT}, "maximum context length"),
        ({"tools": [{"type": "file_search"}]}, "'file_search'"),
        ({"tools": [MAPS, WEATHER | {"name": "maps__weather"}]}, "both be named maps__weather"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tool_choice": {"type": "custom", "name": "f"}}, "tool_choice names 'f'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(http, fields, words):
    error = http.post("/v1/responses", json={"input": "Hi", **fields}).json()["error"]
    assert error["code"] == 400 and words in error["message"]


def test_a_number_that_cannot_be_sent_back_is_a_400(http):
    body = json.dumps({"input": "Hi", "tools": [WEATHER | {"parameters": {"maximum": 7}}]})
    headers = {"Content-Type": "application/json"}
    response = http.post("/v1/responses", content=body.replace("7", "1e999"), headers=headers)
    assert response.status_code == 400


def test_no_damaged_item_gets_a_5xx(http):
    items = [
        user([{"type": "input_text", "text": "a"}]),
        {"type": "reasoning", "summary": [{"text": "b"}], "content": [{"text": "c"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "", "status": "done"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "text", "text": ""}]},
        {"type": "additional_tools", "tools": [MAPS]},
    ]
    rng, statuses = random.Random(0), set()
    for _ in range(100):
        body = {"input": damaged(items, rng), "max_output_tokens": 1}
        statuses.add(http.post("/v1/responses", json=body).status_code)
    assert statuses == {200, 400}
