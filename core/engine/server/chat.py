"""`/v1/chat/completions`."""

import uuid
from collections.abc import Iterable

from engine._errors import RequestError
from engine.runtime.request import Delta, Request
from engine.server import logprobs
from engine.server.bodies import ChatBody
from engine.server.responding import Json
from engine.server.service import Service
from engine.server.tools import ToolUse
from engine.text.reasoning import ReasoningSplitter, Thinking
from engine.text.tool_calls import CallPiece


class ChatCompletion:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.")
        intake, keywords = service.intake, body.sampling_keywords()
        if body.max_completion_tokens is not None:
            keywords["max_tokens"] = body.max_completion_tokens
        tools = ToolUse(body, service.tool_call_parser, keywords["structured_outputs"] is not None)
        if tools.structure:
            keywords["structured_outputs"] = tools.structure
        elif tools.parser() and body.skip_special_tokens is None:
            keywords["skip_special_tokens"] = False  # Some models have their tags as such.
        params = intake.params(
            **keywords, usual_max_tokens=None, logprobs=body.top_logprobs if body.logprobs else None
        )
        text = body.render(intake.tokenizer, body.messages)
        thinking = Thinking.after(text, service.reasoning_parser)
        request = intake.request(
            text,
            params,
            add_special_tokens=body.add_special_tokens,
            cache_salt=body.cache_salt,
            thinking=thinking,
        )
        service.check_fits(request, keywords["max_tokens"])
        self.requests = [request]
        self._body, self._tokenizer = body, intake.tokenizer
        self._messages = [_Message(body, thinking, tools) for _ in range(params.n)]
        self._started: set[int] = set()

    def extras(self) -> Json:
        (request,), extras = self.requests, Json()
        if request.params.prompt_logprobs is not None:
            extras["prompt_logprobs"] = logprobs.of_prompt(request)
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = request.output.prompt_token_ids
        return extras

    def whole(self, request: Request, output: Delta) -> Json:
        message = self._messages[output.index].read(output)
        if message.keys() - {"content"}:
            message.setdefault("content", None)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {**self._choice(output), "message": {"role": "assistant", **message}}

    def chunks(self, request: Request, update: Delta) -> Iterable[Json]:
        if update.index not in self._started:
            self._started.add(update.index)
            opening = self._choice(Delta(update.index, "", []))
            yield {**opening, "delta": {"role": "assistant", "content": ""}}
        delta = self._messages[update.index].read(update)
        yield {**self._choice(update), "delta": delta}

    def _choice(self, output: Delta) -> Json:
        called = output.finish_reason == "stop" and self._messages[output.index].chose_tools
        choice = {
            "index": output.index,
            "logprobs": logprobs.of_chat(self._tokenizer, output, self._body.top_logprobs),
            "finish_reason": "tool_calls" if called else output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        return {**choice, "token_ids": output.token_ids} if self._body.return_token_ids else choice


class _Message:
    """Sorts one choice's text into reasoning, content and tool calls."""

    def __init__(self, body: ChatBody, thinking: Thinking, tools: ToolUse) -> None:
        self._body, self._named = body, tools.named
        self._reasoning, self._calls = ReasoningSplitter(thinking), tools.parser()

    @property
    def chose_tools(self) -> bool:
        """As with OpenAI, the call of a tool that the request named ends with a plain "stop"."""
        return self._calls is not None and self._calls.calls > 0 and not self._named

    def read(self, output: Delta) -> Json:
        last, fields = output.finish_reason is not None, Json()
        reasoning, content = self._reasoning.push(output.text, last)
        if reasoning and self._body.include_reasoning:
            # vLLM renamed this field, and clients read one name or the other.
            fields["reasoning"] = fields["reasoning_content"] = reasoning
        if self._calls is not None:
            content, pieces = self._calls.push(content, last)
            if kept := [p for p in pieces if p.index == 0 or self._body.parallel_tool_calls]:
                fields["tool_calls"] = list(map(_tool_call, kept))
        if content or not fields:
            fields["content"] = content
        return fields


def _tool_call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        "id": f"call_{uuid.uuid4().hex}",
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
