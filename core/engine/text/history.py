"""Past tool calls, in the form that a chat template takes them."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

CALL_ID_LENGTH = 9
"""Mistral's templates take no other."""


@dataclass(frozen=True)
class CallStyle:
    """Templates differ in these, and none says how. The defaults suit most."""

    text_arguments: bool = False
    """It joins the arguments as JSON text, and cannot take an object."""
    short_ids: bool = False
    only_objects: bool = False
    """It loops over the arguments, and cannot take text."""

    @classmethod
    def found_by(cls, render: Callable[..., str]) -> "CallStyle":
        """The first in which a sample call reaches the prompt."""
        for choices in itertools.product((False, True), repeat=2):
            if (style := cls(*choices))._shows(render, '{"key": "sample-value"}'):
                takes_text = style._shows(render, '{"key": "sample-value')
                return replace(style, only_objects=not takes_text)
        return cls()

    def adapt(self, message: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if isinstance(calls := message.get("tool_calls"), list):
            changes["tool_calls"] = list(map(self._call, calls))
        if "tool_call_id" in message:
            changes["tool_call_id"] = self._id(message["tool_call_id"])
        return message | changes

    def _call(self, call: Any) -> Any:
        if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
            return call
        function = {**function, "arguments": self._arguments(function.get("arguments"))}
        call = {**call, "type": call.get("type") or "function", "function": function}
        return {**call, "id": self._id(call["id"])} if "id" in call else call

    def _arguments(self, given: Any) -> Any:
        """OpenAI's clients hold them as JSON text. That of a call that was cut short is no JSON."""
        value = given
        if isinstance(given, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(given.strip() or "null")
        if value in (None, "", []):
            given = value = {}
        if self.text_arguments:
            return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        if isinstance(value, dict):
            return value
        return {"arguments": value} if self.only_objects else value

    def _id(self, given: Any) -> Any:
        if not self.short_ids or re.fullmatch(f"[a-zA-Z0-9]{{{CALL_ID_LENGTH}}}", str(given)):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]

    def _shows(self, render: Callable[..., str], arguments: str) -> bool:
        call = {"id": "call_sample", "function": {"name": "find", "arguments": arguments}}
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "1", "tool_call_id": "call_sample", "name": "find"},
        ]
        key = {"type": "string", "description": "A key."}
        schema = {"type": "object", "properties": {"key": key}, "required": ["key"]}
        function = {"name": "find", "description": "Finds.", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        try:
            text = render(list(map(self.adapt, messages)), tools=tools, tokenize=False)
        except Exception:  # A template is a program, and may raise anything.
            return False
        # An object that is joined as text reads as Python, which is not what the model wrote.
        return "sample-value" in text and "{'key': 'sample-value'}" not in text
