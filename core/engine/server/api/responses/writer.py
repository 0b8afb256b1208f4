"""The response, and its stream of events."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator

from engine._errors import RequestError
from engine.server.api.completions.chat import ChatCompletion
from engine.server.api.parts import Part, PartsWriter
from engine.server.api.responses.body import ResponsesBody
from engine.server.api.responses.custom_input import InputReader
from engine.server.api.responses.tools import CustomTool, HostedTool
from engine.server.errors import describe_error
from engine.server.service import Service
from engine.server.transport.responding import Json

# For each type of item: how its id begins, what its events are called, and where its text goes.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseWriter(PartsWriter):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        self._tool_set = tool_set = body.tool_set()
        chat = ChatCompletion(service, body.as_chat(service.intake.tokenizer, tool_set))
        super().__init__(chat, body.stream, body.warnings() + tool_set.warnings)
        params = chat.requests[0].params
        self._common_fields = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name(body.model),
            "temperature": params.temperature,
            "top_p": params.top_p,
            **_echo(body),
            **self._extras,
        }
        self._numbers = itertools.count()
        self._items: list[Json] = []
        """The finished items."""
        self._open: _Item

    def response_body(self) -> Json:
        prompt_tokens = len(self._output.prompt_token_ids)
        cached = {"cached_tokens": self._output.num_cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": self._generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt_tokens + self._generated,
        }
        if self._last_chunk["finish_reason"] == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage, completed_at=int(time.time()))

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def closing(self) -> Iterator[Json]:
        response = self.response_body()
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Iterator[Json]:
        info = describe_error(error)
        code = "invalid_prompt" if info.status == 400 else "server_error"
        cause = {"code": code, "message": info.message}
        yield self._event("failed", response=self._response("failed", error=cause))

    def _part_began(self, part: Part) -> Iterator[Json]:
        if part.kind == "call":
            offered = self._tool_set.offered[part.name]
            kind = "custom_tool_call" if isinstance(offered.tool, CustomTool) else "function_call"
            fields = {"call_id": part.call_id, "name": offered.tool.name}
            fields |= {"namespace": offered.namespace} if offered.namespace else {}
            item = _Item(kind, part.index, fields)
        elif part.kind == "text":
            item = _Item("message", part.index, {"role": "assistant"})
        else:
            item = _Item("reasoning", part.index, {"summary": []})
        self._open = item
        yield self._event("output_item.added", output_index=part.index, item=item.as_json(None))
        if item.has_content:
            yield self._event("content_part.added", **item.position, part=item.content(""))

    def _part_grew(self, part: Part, piece: str) -> Iterator[Json]:
        reader = self._open.reader
        yield from self._delta(reader.push(piece) if reader else piece)

    def _part_ended(self, part: Part) -> Iterator[Json]:
        item = self._open
        yield from self._delta(item.reader.flush() if item.reader else "")
        text = "".join(item.pieces)
        done = item.text_event({item.text_field: text})
        if item.kind == "function_call":
            done["name"] = item.fields["name"]  # Older clients require it.
        yield self._event(f"{item.event_name}.done", **done)
        if item.has_content:
            # litellm's type for this event has the text under another name.
            content = item.content(text) | ({"reasoning": text} if item.kind == "reasoning" else {})
            yield self._event("content_part.done", **item.position, part=content)
        self._items.append(item.as_json(text, "incomplete" if part.is_truncated else "completed"))
        yield self._event("output_item.done", output_index=part.index, item=self._items[-1])

    def _delta(self, piece: str) -> Iterator[Json]:
        if piece:
            item = self._open
            item.pieces.append(piece)
            yield self._event(f"{item.event_name}.delta", **item.text_event({"delta": piece}))

    def _response(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {
            **self._common_fields,
            "status": status,
            "output": list(self._items),
            **unset,
            **fields,
        }

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


class _Item:
    """An item of the output, while it is written."""

    def __init__(self, kind: str, index: int, fields: Json) -> None:
        prefix, self.event_name, self.text_field = _ITEMS[kind]
        self.kind, self.fields = kind, fields
        self.has_content = kind in ("reasoning", "message")
        self.reader = InputReader() if kind == "custom_tool_call" else None
        self.pieces: list[str] = []
        self.position: Json = {"item_id": f"{prefix}_{uuid.uuid4().hex}", "output_index": index}
        if self.has_content:
            self.position["content_index"] = 0

    def as_json(self, text: str | None, status: str = "in_progress") -> Json:
        item = {"type": self.kind, "id": self.position["item_id"], "status": status, **self.fields}
        if self.has_content:
            return item | {"content": [] if text is None else [self.content(text)]}
        return item | {self.text_field: text or ""}

    def content(self, text: str) -> Json:
        more: Json = {"annotations": [], "logprobs": []} if self.kind == "message" else {}
        return {"type": self.event_name, "text": text, **more}

    def text_event(self, fields: Json) -> Json:
        return self.position | fields | ({"logprobs": []} if self.kind == "message" else {})


def _echo(body: ResponsesBody) -> Json:
    """The request's fields that a response repeats."""
    names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice"}
    echo = body.model_dump(include=names | {"reasoning", "text"}, by_alias=True, exclude_none=True)
    text_format = echo["text"].setdefault("format", {"type": "text"})
    if text_format["type"] == "json_schema":
        text_format.setdefault("name", "response")
    echo["tools"] = [
        tool.model_dump(exclude_none=True)
        for tool in body.tools
        if not isinstance(tool, HostedTool)
    ]
    try:
        json.dumps(echo, allow_nan=False)
    except ValueError as error:
        raise RequestError("A schema has a number past 1e308. Use a smaller one.") from error
    return echo | {"store": False, "background": False, "truncation": body.truncation}
