"""From a request of the Responses or the Messages API to a chat request."""

from functools import lru_cache
from typing import Any, ClassVar

from fastapi.exceptions import RequestValidationError
from pydantic import ConfigDict, ValidationError

from engine._errors import RequestError
from engine.server.api.completions.bodies import ChatBody
from engine.server.api.fields import RequestModel
from engine.server.transport.responding import Json
from engine.text.chat import content_of, render_chat
from engine.text.tokenizer import Tokenizer

# Fields of the chat route whose results these APIs cannot return.
_CHAT_ONLY = ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids")


class TranslatedBody(RequestModel):
    """Fields that it does not declare go to the chat route, which validates or ignores them."""

    model_config = ConfigDict(extra="allow")
    not_implemented: ClassVar[dict[str, str]]
    """Fields that would change the result, each with what to do instead."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        for name, advice in cls.not_implemented.items():
            if fields.get(name):
                raise RequestError(f"{name} is not implemented. {advice}")
        for name in _CHAT_ONLY:
            if fields.get(name):
                raise RequestError(f"{name} is not on this route. Use /v1/chat/completions.")
        if fields.get("n") not in (None, 1):
            raise RequestError("This route gives one answer. For n, use /v1/chat/completions.")

    def choice_count(self) -> int:
        return 1

    def _chat_body(self, conversation: "Conversation", **translated: Any) -> ChatBody:
        fields = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        fields |= self.model_extra or {}
        fields |= {name: value for name, value in translated.items() if value is not None}
        fields["messages"] = conversation.messages()
        if conversation.is_prefilled:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        try:
            return ChatBody.model_validate(fields)
        except ValidationError as error:
            causes = [{**cause, "loc": ("body", *cause["loc"])} for cause in error.errors()]
            raise RequestValidationError(causes) from error


class Conversation:
    """Chat messages, built so that an agent's next prompt begins with its last one.

    The order is kept, and consecutive messages of one role are merged, as the model wrote them.
    Content parts are passed on unchecked: the chat route validates them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.is_prefilled = False
        """Whether the model is to continue the last message."""
        self._tokenizer = tokenizer
        self._turns: list[Json] = []
        self._called: dict[str, str] = {}

    def messages(self) -> list[Json]:
        return [
            turn | {"reasoning": "\n".join(turn["reasoning"])} if "reasoning" in turn else turn
            for turn in self._turns
        ]

    def add_content(self, role: str, content: str | list[Any]) -> None:
        if role in ("system", "developer"):
            is_late = any(message["role"] != "system" for message in self._turns[:2])
            role = "user" if is_late and not self._takes_late_system() else "system"
        self._turn(role)["content"] += [content] if isinstance(content, str) else content

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        self._called[call_id] = name
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str, content: str | list[Any]) -> None:
        message = {"role": "tool", "tool_call_id": call_id, "content": content}
        # Some templates show the tool's name with its result.
        self._turns.append(message | {"name": self._called.get(call_id)})

    def prefill(self) -> None:
        """Have the model continue the last message, if that is the assistant's text."""
        last = self._turns[-1] if self._turns else {}
        if last.get("role") == "assistant" and "tool_calls" not in last:
            self.is_prefilled = bool(content_of(last))
            if not self.is_prefilled:
                self._turns.pop()

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]

    def _takes_late_system(self) -> bool:
        return _keeps_system_in_place(
            self._tokenizer, str(self._tokenizer.pretrained.chat_template)
        )


@lru_cache(maxsize=1)
def _keeps_system_in_place(tokenizer: Tokenizer, template: str) -> bool:
    """Many templates refuse a later system message, drop it, or move it to the top.

    `template` is the tokenizer's, and is here for the cache's key.
    """
    roles = "system", "user", "assistant", "system", "user", "system"
    messages = [{"role": role, "content": f"sample-{at}"} for at, role in enumerate(roles)]
    try:
        text = render_chat(tokenizer, messages)
    except RequestError:
        return False
    places = [text.find(message["content"]) for message in messages]
    return min(places) >= 0 and places == sorted(places)
