"""Scripts for the mock model, and the rules that streams of Responses and Messages must keep.

The clients' environment imports this too, so it needs nothing but `openai`.
"""

import json

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

KEY, CONTEXT = "sesame", 4096
FAULT = "\a"
"""The mock model's logits are NaN where it would say this."""

_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


def script(*turns):
    """A user's message that tells the mock model what to say in each turn."""
    return "".join(f"«{turn}»" for turn in turns)


def call(name, /, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"


def damaged(value, rng):
    """A copy in which one value, at any depth, is of another kind."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key, copy = rng.choice(keys), value.copy()
    if value[key] and isinstance(value[key], dict | list) and rng.random() < 0.85:
        copy[key] = damaged(value[key], rng)
    else:
        copy[key] = rng.choice([None, 7, True, "", "incomplete", [], [7], [[]], {}, {"type": []}])
    return copy


def named_events(stream):
    *blocks, rest = stream.split("\n\n")
    assert not rest
    events = []
    for name, data in (block.split("\n") for block in blocks):
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def response_of(stream):
    """The last event's response, once the events are valid and add up to it."""
    events = named_events(stream)
    for event in events:
        # The SDK itself builds its models without validating.
        _RESPONSE_EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    response = last["response"]
    assert (last["type"], response["id"]) == (
        f"response.{response['status']}",
        created["response"]["id"],
    )
    for index, item in enumerate(response["output"]):
        own = [event for event in middle if event["output_index"] == index]
        assert own == middle[: len(own)], "Items overlap."
        _check_item(item, own)
        del middle[: len(own)]
    assert not middle or response["status"] == "failed"
    return response


def _check_item(item, events):
    added, *inner, done = events
    assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
    assert (done["type"], done["item"]) == ("response.output_item.done", item)
    assert {event["item_id"] for event in inner} == {item["id"]}
    holder = item
    if "content" in item:
        opened, *inner, closed = inner
        (holder,) = item["content"]
        assert (opened["type"], opened["part"]["text"]) == ("response.content_part.added", "")
        assert closed["type"] == "response.content_part.done"
        assert closed["part"] | holder == closed["part"]
    (field,) = holder.keys() & {"text", "arguments", "input"}
    *deltas, whole = inner
    assert "".join(event["delta"] for event in deltas) == whole[field] == holder[field]


def message_of(stream):
    """The message that the events add up to, once they are in order."""
    start, *middle, ending, stop = named_events(stream)
    kinds = [event["type"] for event in (start, ending, stop)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    assert start["message"]["usage"] == ending["usage"] | {"output_tokens": 0}
    blocks = []
    while middle:
        own = [event for event in middle if event["index"] == len(blocks)]
        assert own == middle[: len(own)], "Blocks overlap."
        blocks.append(_block_of(own))
        del middle[: len(own)]
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def _block_of(events):
    start, *deltas, stop = events
    assert (start["type"], stop["type"]) == ("content_block_start", "content_block_stop")
    block, arguments = start["content_block"], ""
    for delta in (event["delta"] for event in deltas):
        if delta["type"] == "input_json_delta":
            arguments += delta["partial_json"]
        else:
            field = delta["type"].removesuffix("_delta")
            block[field] += delta[field]
    return block | {"input": json.loads(arguments)} if arguments else block
