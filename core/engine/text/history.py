"""Past calls and reasoning, in the form that a chat template takes them.

A turn that renders as the model wrote it is found in the prefix cache.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from engine.text.calls.formats import CallFormat, JsonCalls

Json = dict[str, Any]

CALL_ID_LENGTH = 9
"""Mistral's templates take no other."""


@dataclass(frozen=True, kw_only=True)
class HistoryStyle:
    """What a template requires, as `TemplateProbe` finds it. The defaults suit most."""

    text_arguments: bool = False
    """It joins the arguments as JSON text, and cannot take an object."""
    only_objects: bool = False
    """It loops over the arguments, and cannot take text."""
    short_ids: bool = False
    numbered_ids: bool = False
    """It shows a call's id in the place of its name, as `functions.NAME:N`."""
    one_call: bool = False
    """It takes one call in a message."""
    calls_as_content: CallFormat | None = None
    """It does not read `tool_calls`, and its model writes them in this format."""
    reasoning_in: Literal["reasoning", "thinking", "content"] = "reasoning"
    reasoning_or_content: bool = False
    """Beside calls it takes one or the other."""
    reasoning_padding: tuple[str, str] = ("", "")
    """What it puts around the reasoning. The model wrote that too, so it is stripped first."""
    described_tools: bool = False
    """It cannot do without a tool's description or parameters."""

    def messages(self, given: list[Json]) -> list[Json]:
        messages = [self._with_calls(message) for message in given]
        if self.numbered_ids:
            _number_ids(messages)
        if self.one_call:
            messages = list(_one_call_each(messages))
        return [self._with_reasoning(message) for message in messages]

    def tool(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (self.described_tools and isinstance(function := given.get("function"), Mapping)):
            return given
        nothing = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return {**given, "function": {**function, **nothing, **function}}

    def _with_calls(self, message: Json) -> Json:
        message = dict(message)
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = list(map(self._call, calls))
            if self.calls_as_content and (functions := [c["function"] for c in _calls(message)]):
                message["content"] += _written(self.calls_as_content, functions)
        if "tool_call_id" in message:
            message["tool_call_id"] = self._id(message["tool_call_id"])
        return message

    def _with_reasoning(self, message: Json) -> Json:
        if message["role"] != "assistant" or not isinstance(text := message.get("reasoning"), str):
            return message
        text = text.removeprefix(self.reasoning_padding[0]).removesuffix(self.reasoning_padding[1])
        content = message["content"]
        if self.reasoning_or_content and content and "tool_calls" in message:
            text, content = f"{text}\n{content}", ""
        if self.reasoning_in == "content":
            content = [{"type": "thinking", "thinking": text}, {"type": "text", "text": content}]
        own = {"thinking": text} if self.reasoning_in == "thinking" else {}
        return {**message, "content": content, "reasoning": text, "reasoning_content": text, **own}

    def _call(self, call: Any) -> Any:
        if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
            return call
        function = {**function, "arguments": self._arguments(function.get("arguments"))}
        call = {**call, "type": call.get("type") or "function", "function": function}
        return {**call, "id": self._id(call["id"])} if "id" in call else call

    def _arguments(self, given: Any) -> Any:
        """OpenAI's clients send JSON text, which is invalid if the call was truncated."""
        value = given
        if isinstance(given, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(given.strip() or "null")
        if value in (None, "", []):
            given = value = {}
        if self.text_arguments:
            return given if isinstance(given, str) else _json(given)
        if isinstance(value, dict):
            return value
        return {"arguments": value} if self.only_objects else value

    def _id(self, given: Any) -> Any:
        if not self.short_ids or re.fullmatch(f"[a-zA-Z0-9]{{{CALL_ID_LENGTH}}}", str(given)):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]


def _calls(message: Json) -> list[Json]:
    """The message's well-formed tool calls."""
    calls = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    return [c for c in calls if isinstance(c, dict) and isinstance(c.get("function"), dict)]


def _number_ids(messages: list[Json]) -> None:
    numbers, ids = itertools.count(), dict[str, str]()
    for message in messages:
        for call in _calls(message):
            numbered = f"functions.{call['function'].get('name')}:{next(numbers)}"
            ids[str(call.get("id"))] = call["id"] = numbered
        if (old := str(message.get("tool_call_id"))) in ids and "tool_call_id" in message:
            message["tool_call_id"] = ids[old]


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Each call in a message of its own, followed by its result."""
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        if len(calls := _calls(message)) < 2:
            yield from (message, *results)
            continue
        by_id: dict[str, list[Json]] = {}
        for result in results:
            by_id.setdefault(str(result.get("tool_call_id")), []).append(result)
        for at, call in enumerate(calls):
            first = {"role": message["role"], "content": ""} if at else message
            yield {**first, "tool_calls": [call]}
            if own := by_id.get(str(call.get("id"))):
                yield own.pop(0)
        yield from itertools.chain(*by_id.values())


def _written(form: CallFormat, functions: list[Json]) -> str:
    """As JSON objects, or else as Python."""
    if not isinstance(form, JsonCalls):
        calls = [f"{f.get('name')}({_keywords(f['arguments'])})" for f in functions]
        return form.opener + (form.joiner or "").join(calls) + form.closer
    calls = [_json({"name": f.get("name"), form.arguments_key: f["arguments"]}) for f in functions]
    if form.listed:
        return f"{form.opener}[{', '.join(calls)}]{form.closer}"
    return "\n".join(f"{form.opener}\n{call}\n{form.closer}" for call in calls)


def _keywords(arguments: Json) -> str:
    return ", ".join(
        f"{key}={value if value is None or isinstance(value, bool) else _json(value)}"
        for key, value in arguments.items()
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
