"""The message, and its stream of events."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress

from engine.runtime.request import Delta, Request
from engine.server.api.completions.chat import ChatCompletion
from engine.server.api.messages.body import MessagesBody
from engine.server.api.messages.signatures import signature
from engine.server.api.parts import Part, PartsWriter
from engine.server.errors import describe_error
from engine.server.service import Service
from engine.server.transport.responding import Json

# For each kind of part: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(PartsWriter):
    def __init__(self, service: Service, body: MessagesBody) -> None:
        # max_tokens is required, so agents send a large one however little context is left.
        chat_body = body.as_chat(service.intake.tokenizer, body.max_tokens)
        chat = ChatCompletion(service, chat_body, must_fit=False)
        super().__init__(chat, body.stream, body.warnings())
        self._common_fields = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": service.model_name(body.model),
            **self._extras,
        }
        self._max_tokens, self._context_len = body.max_tokens, service.intake.max_model_len
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")

    def response_body(self) -> Json:
        content = list(map(self._block, self._parts))
        return {**self._common_fields, "content": content, **self._stop(), "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        # message_start waits for the first token, since it tells how much was cached.
        yield from ()

    def events(self, request: Request, update: Delta) -> Iterator[Json]:
        if not self._last_chunk:
            unset = dict.fromkeys(("stop_reason", "stop_sequence"))
            message = {**self._common_fields, "content": [], **unset, "usage": self._usage()}
            yield {"type": "message_start", "message": message}
        yield from super().events(request, update)

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: Exception) -> Iterator[Json]:
        yield describe_error(error).for_anthropic()

    def _part_began(self, part: Part) -> Iterator[Json]:
        block = self._block(part) | ({"signature": ""} if part.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": part.index, "content_block": block}

    def _part_grew(self, part: Part, piece: str) -> Iterator[Json]:
        if part.kind != "reasoning" or not self._omits_thinking:
            yield _delta(part, *_DELTAS[part.kind], piece)

    def _part_ended(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            yield _delta(part, "signature_delta", "signature", self._block(part)["signature"])
        yield {"type": "content_block_stop", "index": part.index}

    def _block(self, part: Part) -> Json:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "reasoning":
            shown, omitted = ("", part.text) if self._omits_thinking else (part.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature(omitted)}
        if (arguments := _as_object(part.text)) is None:
            # No tool accepts this, so none runs with partial arguments.
            arguments = {"INVALID_JSON": part.text}
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}

    def _stop(self) -> Json:
        calls, stop = [part for part in self._parts if part.kind == "call"], None
        if self._last_chunk["finish_reason"] == "length":
            is_full = len(self._output.prompt_token_ids) + self._generated >= self._context_len
            is_early = self._generated < self._max_tokens
            reason = "model_context_window_exceeded" if is_full and is_early else "max_tokens"
        elif calls and all(_as_object(call.text) is not None for call in calls):
            reason = "tool_use"
        elif isinstance(self._last_chunk["stop_reason"], str):
            reason, stop = "stop_sequence", self._last_chunk["stop_reason"]
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        # Unlike OpenAI's, this input_tokens leaves out those that were cached.
        cached = self._output.num_cached_tokens
        return {
            "input_tokens": len(self._output.prompt_token_ids) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._generated,
        }


def _delta(part: Part, kind: str, field: str, text: str) -> Json:
    delta = {"type": kind, field: text}
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _as_object(arguments: str) -> Json | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments or "{}"), dict):
            json.dumps(value, allow_nan=False)  # Python reads NaN and 1e999, which cannot be sent.
            return value
    return None
