"""`/v1/chat/completions`."""

import json
import random
import string
from collections.abc import Iterable
from dataclasses import replace

from engine._errors import RequestError
from engine.runtime.request import Delta, Request
from engine.server.api.completions import logprobs
from engine.server.api.completions.bodies import ChatBody
from engine.server.api.completions.tools import CallParser, ToolUse
from engine.server.service import Service
from engine.server.transport.responding import Json
from engine.text.calls.json_parser import is_truncated
from engine.text.calls.pieces import CallPiece
from engine.text.chat import content_of
from engine.text.history import CALL_ID_LENGTH
from engine.text.output import OutputFormat
from engine.text.reasoning import REASONING_FORMATS, ReasoningStart
from engine.text.schemas import not_enforced


class ChatCompletion:
    id_prefix, response_object, chunk_object = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )

    def __init__(self, service: Service, body: ChatBody, *, must_fit: bool = True) -> None:
        """Unless `must_fit`, a `max_tokens` beyond the context is lowered, and not refused."""
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.")
        intake, keywords = service.intake, body.sampling_keywords()
        if body.max_completion_tokens is not None:
            keywords["max_tokens"] = body.max_completion_tokens
        has_structure = keywords["structured_outputs"] is not None
        tools = ToolUse(body, service.tool_call_parser, has_structure, intake.tokenizer)
        if tools.structure:
            keywords["structured_outputs"] = tools.structure
        params = intake.params(
            **keywords, usual_max_tokens=None, logprobs=body.top_logprobs if body.logprobs else None
        )
        text, images = body.render_with_images(intake, body.messages)
        continued = content_of(body.messages[-1]) if body.continue_final_message else ""
        thinking = None
        if service.reasoning_parser:
            reasoning = REASONING_FORMATS[service.reasoning_parser]
            thinking = reasoning.start(text, continued)
            continued = "" if thinking else continued.rpartition(reasoning.closer)[2]
        if thinking and tools.structure:
            thinking = replace(thinking, forces_calls=True)
        form = OutputFormat(
            new_message=not body.continue_final_message, thinking=thinking, calls=tools.form
        )
        request = intake.request(
            text,
            params,
            add_special_tokens=body.add_special_tokens,
            cache_salt=body.cache_salt,
            priority=body.priority,
            adapter=service.adapter(body.model),
            form=form,
            alternative=tools.alternative,
            images=images,
        )
        if must_fit:
            service.check_fits(request, keywords["max_tokens"])
        self.requests = [request]
        self._body, self._tokenizer = body, intake.tokenizer
        self._unenforced = request.unenforced + tools.unenforced
        self._messages = [
            _Message(body, parser, thinking) for parser in tools.parsers(params.n, continued)
        ]
        self._started: set[int] = set()

    def extras(self) -> Json:
        (request,), extras = self.requests, Json()
        if request.params.prompt_logprobs is not None:
            extras["prompt_logprobs"] = logprobs.of_prompt(request)
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = request.output.prompt_token_ids
        if self._unenforced:
            extras["warnings"] = [not_enforced(self._unenforced)]
        return extras

    def choice(self, request: Request, output: Delta) -> Json:
        message = self._messages[output.index].read(output)
        if message.keys() - {"content"}:
            message.setdefault("content", None)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {**self._choice_fields(output), "message": {"role": "assistant", **message}}

    def chunks(self, request: Request, update: Delta) -> Iterable[Json]:
        if update.index not in self._started:
            self._started.add(update.index)
            opening = self._choice_fields(Delta(update.index, "", []))
            yield {**opening, "delta": {"role": "assistant", "content": ""}}
        delta = self._messages[update.index].read(update)
        yield {**self._choice_fields(update), "delta": delta}

    def _choice_fields(self, output: Delta) -> Json:
        choice = {
            "index": output.index,
            "logprobs": logprobs.of_chat(self._tokenizer, output, self._body.top_logprobs),
            "finish_reason": self._messages[output.index].finish_reason(output),
            "stop_reason": output.stop_reason,
        }
        return {**choice, "token_ids": output.token_ids} if self._body.return_token_ids else choice


class _Message:
    """One choice's reasoning, content and tool calls."""

    def __init__(
        self, body: ChatBody, calls: CallParser | None, thinking: ReasoningStart | None
    ) -> None:
        self._body, self._calls = body, calls
        self._inline = thinking.form if thinking and thinking.form.in_content else None
        self._is_reasoning = False
        self._arguments: dict[int, list[str]] = {}

    def finish_reason(self, output: Delta) -> str | None:
        """Clients run the calls on "tool_calls", so it needs arguments that they can read."""
        if output.finish_reason != "stop" or not self._arguments:
            return output.finish_reason
        for arguments in map("".join, self._arguments.values()):
            try:
                json.loads(arguments)
            except (ValueError, RecursionError):
                return "length" if is_truncated(arguments) else "stop"
        # As with OpenAI, the call of a tool that the request named ends with a plain "stop".
        return "tool_calls" if isinstance(self._body.tool_choice, str) else "stop"

    def read(self, output: Delta) -> Json:
        content, fields = output.text, Json()
        if output.reasoning and self._body.include_reasoning and not self._inline:
            # vLLM renamed this field, and clients read one name or the other.
            fields["reasoning"] = fields["reasoning_content"] = output.reasoning
        if self._calls is not None:
            content, pieces = self._calls.push(content, output.finish_reason is not None)
            if kept := [p for p in pieces if p.index == 0 or self._body.parallel_tool_calls]:
                fields["tool_calls"] = list(map(_tool_call, kept))
            for piece in kept:
                self._arguments.setdefault(piece.index, []).append(piece.arguments)
        if (content := self._inline_reasoning(output) + content) or not fields:
            fields["content"] = content
        return fields

    def _inline_reasoning(self, output: Delta) -> str:
        """The new reasoning with its tags, for a format that leaves it in the content."""
        if not (self._inline and self._body.include_reasoning):
            return ""
        text = output.reasoning
        if text and not self._is_reasoning:
            text, self._is_reasoning = self._inline.opener + text, True
        if self._is_reasoning and (output.text or output.finish_reason == "stop"):
            text, self._is_reasoning = f"{text}{self._inline.closer}\n\n", False
        return text


def _tool_call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        "id": "".join(random.choices(string.ascii_letters + string.digits, k=CALL_ID_LENGTH)),
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
