"""Agents' libraries, set up as docs/clients.md says, against a mock model: `./dev clients`."""

from clients.loopback import recording_proxy  # First: it sets what the clients read at import.

# isort: split
import asyncio
import json
import os
import uuid

import agents
import anthropic
import litellm
import openai
import pydantic_ai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from litellm.llms.openai.responses.transformation import OpenAIResponsesAPIConfig
from openai.types.chat import ChatCompletionChunk
from pydantic import BaseModel, TypeAdapter

from support.apis import CONTEXT, FAULT, KEY, call, message_of, named_events, response_of, script

ANSWER = "It rains in Köln."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)


class Report(BaseModel):
    sky: str


@pytest.fixture
def proxy(monkeypatch):
    with recording_proxy(monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def cities():
    """Those that the tool was called for."""
    return []


@pytest.fixture
def weather(cities):
    def weather(city: str) -> str:
        """Today's weather."""
        cities.append(city)
        return "rain"

    return weather


def task():
    """Its beginning is new, so that only the loop's own first turn can have cached it."""
    first = "<think>Look it up.</think>One moment." + call("weather", city="Köln")
    return uuid.uuid4().hex + script(first, f"<think>Wet.</think>{ANSWER}")


def check_loop(proxy, route):
    """Two streams of valid events, and the second found the first's prompt and answer cached."""
    assert [path for path, _ in proxy.answers] == [route] * 2
    (total, _), (_, cached) = (USAGE[route](stream.decode()) for _, stream in proxy.answers)
    # The last token was never read, and only full blocks are cached.
    assert cached == (total - 1) // 16 * 16


def responses_usage(stream):
    usage = response_of(stream)["usage"]
    return usage["total_tokens"], usage["input_tokens_details"]["cached_tokens"]


def messages_usage(stream):
    for event in named_events(stream):
        MESSAGE_EVENT.validate_json(json.dumps(event), strict=True)
    usage = message_of(stream)["usage"]
    return sum(usage.values()), usage["cache_read_input_tokens"]


def chat_usage(stream):
    lines = [line.removeprefix("data: ") for line in stream.split("\n\n")[:-2]]
    *_, last = (ChatCompletionChunk.model_validate_json(line, strict=True) for line in lines)
    return last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens


USAGE = {
    "/v1/responses": responses_usage,
    "/v1/messages": messages_usage,
    "/v1/chat/completions": chat_usage,
}


@pytest.mark.parametrize("typed", [False, True])
def test_openai_agents(proxy, weather, cities, typed):
    agent = agents.Agent(
        name="Forecaster",
        model="mock",
        instructions="Be brief.",
        tools=[agents.function_tool(weather)],
        output_type=Report if typed else None,
    )
    # The grammar of a typed answer leaves room for calls, but not for prose.
    prompt = script(call("weather", city="Köln"), '{"sky": "wet"}') if typed else task()

    async def run():
        result = agents.Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert (asyncio.run(run()), cities) == (Report(sky="wet") if typed else ANSWER, ["Köln"])
    check_loop(proxy, "/v1/responses")


@pytest.mark.parametrize(
    ("model", "route"), [("openai:mock", "/v1/responses"), ("anthropic:mock", "/v1/messages")]
)
def test_pydantic_ai(proxy, weather, cities, model, route):
    agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[weather])

    async def read(_, events):
        async for _ in events:
            pass

    result = asyncio.run(agent.run(task(), event_stream_handler=read))
    assert (result.output, cities) == (ANSWER, ["Köln"])
    check_loop(proxy, route)


@pytest.mark.parametrize(
    ("model", "path", "route"),
    [
        ("hosted_vllm/mock", "/v1", "/v1/chat/completions"),
        ("anthropic/mock", "", "/v1/messages"),
    ],
)
def test_litellm_completion(proxy, weather, cities, model, path, route):
    messages, tools = (
        [{"role": "user", "content": task()}],
        [{"type": "function", "function": FUNCTION}],
    )
    server = {
        "api_base": proxy.url + path,
        "api_key": KEY,
        "stream_options": {"include_usage": True},
    }
    for _ in range(2):
        chunks = litellm.completion(model, messages, tools=tools, stream=True, **server)
        message = litellm.stream_chunk_builder(list(chunks)).choices[0].message
        messages.append(message.model_dump())
        for asked in message.tool_calls or ():
            result = weather(**json.loads(asked.function.arguments))
            messages.append({"role": "tool", "tool_call_id": asked.id, "content": result})
    assert (message.content, cities) == (ANSWER, ["Köln"])
    check_loop(proxy, route)


@pytest.mark.parametrize("model", ["hosted_vllm/mock", "openai/mock"])
def test_litellm_responses(proxy, weather, cities, model):
    # For a model that it does not know, it asks for a whole answer and only plays a stream.
    litellm.register_model({model: {"supports_native_streaming": True}})
    items, tools = [{"role": "user", "content": task()}], [{"type": "function", **FUNCTION}]
    server = {"api_base": f"{proxy.url}/v1", "api_key": KEY}
    for _ in range(2):
        *_, last = litellm.responses(input=items, model=model, tools=tools, stream=True, **server)
        output = last.response.model_dump(exclude_none=True)["output"]
        items += output
        for asked in (item for item in output if item["type"] == "function_call"):
            result = weather(**json.loads(asked["arguments"]))
            items.append(
                {"type": "function_call_output", "call_id": asked["call_id"], "output": result}
            )
    assert (last.response.output_text, cities) == (ANSWER, ["Köln"])
    check_loop(proxy, "/v1/responses")
    for _, stream in proxy.answers:
        for event in named_events(stream.decode()):
            # It has types of its own, and falls back to building them unchecked.
            OpenAIResponsesAPIConfig.get_event_model_class(event["type"]).model_validate(event)


def test_anthropic(proxy, weather, cities):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="mock",
        max_tokens=32000,
        system="Be brief.",
        thinking={"type": "adaptive"},
        messages=[{"role": "user", "content": task()}],
        tools=[anthropic.beta_tool(weather)],
        stream=True,
    )
    *_, last = (stream.get_final_message() for stream in runner)
    assert (last.content[-1].text, cities) == (ANSWER, ["Köln"])
    _, refusal = proxy.answers.pop(0)  # It first asks the server to store the conversation.
    assert b"thread_unsupported_request" in refusal
    check_loop(proxy, "/v1/messages")


def test_anthropic_without_a_stream(proxy):
    messages = anthropic.Anthropic().messages
    asked = {"model": "mock", "messages": [{"role": "user", "content": task()}]}
    asked["tools"] = [{"name": "weather", "input_schema": CITY}]
    messages.create(**asked, max_tokens=500)
    message = Message.model_validate_json(proxy.answers[0][1], strict=True)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert messages.count_tokens(**asked).input_tokens == prompt_tokens


@pytest.mark.parametrize(
    ("key", "content", "error", "words"),
    [
        ("wrong", "Hi", anthropic.AuthenticationError, "API key"),
        (KEY, "x" * CONTEXT, anthropic.BadRequestError, "prompt is too long"),
        (KEY, script(f"a{FAULT}"), anthropic.APIStatusError, "NaN"),
    ],
    ids=["key", "context", "in a stream"],
)
def test_anthropic_reads_errors(proxy, key, content, error, words):
    messages = anthropic.Anthropic(api_key=key).messages
    asked = {"model": "mock", "max_tokens": 9, "messages": [{"role": "user", "content": content}]}
    with pytest.raises(error, match=words) as raised:
        list(messages.create(**asked, stream=True))
    ErrorResponse.model_validate(raised.value.body, strict=True)


def test_embeddings_and_rerank(proxy):
    url, texts = os.environ["EMBEDDER_URL"], ["a dog", "the rain in Bonn", "7"]
    answer = openai.OpenAI(base_url=f"{url}/v1").embeddings.create(model="embedder", input=texts)
    vectors = [item.embedding for item in answer.data]
    cosines = [sum(a * b for a, b in zip(v, vectors[1], strict=True)) for v in vectors]
    assert cosines[1] == pytest.approx(1) and max(cosines[::2]) < 0.999

    server = {"model": "hosted_vllm/embedder", "api_base": f"{url}/v1", "api_key": KEY}
    assert litellm.embedding(input=texts, **server).data[2]["embedding"] == pytest.approx(
        vectors[2], abs=1e-5
    )
    best, second = litellm.rerank(query=texts[1], documents=texts, top_n=2, **server).results
    assert (best["index"], best["document"]["text"]) == (1, texts[1])
    assert second["relevance_score"] == pytest.approx(max(cosines[::2]), abs=1e-5)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.embedding(input=["a " * 999], **server)
