"""The request body, and its translation into a chat request."""

from typing import Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, ValidationError

from engine._errors import RequestError
from engine.server.api.completions.bodies import ChatBody
from engine.server.api.fields import MAX_TOOLS, FailFastList, RequestModel
from engine.server.api.responses.custom_input import as_arguments
from engine.server.api.responses.tools import AnyTool, ToolChoice, ToolSet, flat_name
from engine.server.api.translating import Conversation, TranslatedBody
from engine.server.transport.responding import Json
from engine.text.chat import content_of
from engine.text.tokenizer import Tokenizer

_RESEND = "This server stores nothing: send the whole conversation as input."
# What each type of item must have.
_ITEMS = {
    "message": "role (user, assistant, system or developer) and content",
    "reasoning": "content or summary, as a list of parts with text",
    "function_call": "call_id, name and arguments, as strings",
    "function_call_output": "call_id and output",
    "custom_tool_call": "call_id, name and input, as strings",
    "custom_tool_call_output": "call_id and output",
    "additional_tools": "tools, like the request's",
}
_TOOLS: TypeAdapter[list[AnyTool]] = TypeAdapter(FailFastList[AnyTool])


class TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class Text(RequestModel):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(RequestModel):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    not_implemented: ClassVar[dict[str, str]] = {
        "previous_response_id": _RESEND,
        "conversation": _RESEND,
        "previous_input_messages": _RESEND,
        "prompt": "This server stores no prompts: send the text as instructions.",
        "background": "Wait for the response, or stream it.",
        "context_management": "Shorten the conversation in the client.",
        "moderation": "Leave it out.",
        "enable_response_messages": "Leave it out.",
    }

    input: str | FailFastList[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: FailFastList[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field({})

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        super()._refuse_unimplemented(fields)
        if (
            isinstance(more := fields.get("include"), list)
            and "message.output_text.logprobs" in more
        ):
            raise RequestError("Logprobs are not on this route. Use /v1/chat/completions.")

    def tool_set(self) -> ToolSet:
        tools = list(self.tools)
        for at, item in enumerate(self._items()):
            if item.get("type") == "additional_tools":
                try:
                    tools += _TOOLS.validate_python(item.get("tools"))
                except ValidationError as error:
                    raise _bad_item(at, item) from error
        return ToolSet(tools, self.tool_choice)

    def as_chat(self, tokenizer: Tokenizer, tool_set: ToolSet) -> ChatBody:
        conversation, items = Conversation(tokenizer), self._items()
        if self.instructions:
            conversation.add_content("system", self.instructions)
        for at, item in enumerate(items):
            if not _add_item(conversation, item):
                raise _bad_item(at, item)
        if items and items[-1].get("status") in ("in_progress", "incomplete"):
            conversation.prefill()
        return self._chat_body(
            conversation,
            max_tokens=self.max_output_tokens,
            tools=tool_set.functions(),
            tool_choice=tool_set.choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            response_format=self._response_format(),
        )

    def warnings(self) -> list[str]:
        is_usual = self.text.verbosity in (None, "medium")
        return [] if is_usual else ["text.verbosity has no effect. Ask for a length in the prompt."]

    def _items(self) -> list[Json]:
        given = self.input
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def _response_format(self) -> Json | None:
        if (text_format := self.text.format) is None:
            return None
        if text_format.type != "json_schema":
            return {"type": text_format.type}
        if text_format.definition is None:
            raise RequestError("text.format of type json_schema needs schema.")
        schema = {"schema": text_format.definition, "strict": text_format.strict}
        return {"type": text_format.type, "json_schema": schema}


def _add_item(conversation: Conversation, item: Json) -> bool:
    """Whether it was understood."""
    match item.get("type") or "message", item:
        case "message", {
            "role": "user" | "assistant" | "system" | "developer" as role,
            "content": str() | list() as content,
        }:
            conversation.add_content(role, content)
        case "reasoning", _:
            match item.get("content") or item.get("summary") or []:
                case list(parts) if all(isinstance(part, dict) for part in parts):
                    texts = [part.get("text") for part in parts]
                    conversation.add_reasoning(content_of({"content": texts}))
                case _:
                    return False
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(text)}:
            conversation.add_tool_call(call_id, flat_name(name, item.get("namespace")), text)
        case "custom_tool_call", {"call_id": str(call_id), "name": str(name), "input": str(text)}:
            conversation.add_tool_call(
                call_id, flat_name(name, item.get("namespace")), as_arguments(text)
            )
        case "function_call_output" | "custom_tool_call_output", {
            "call_id": str(call_id),
            "output": str() | list() as output,
        }:
            conversation.add_tool_result(call_id, output)
        case kind, _:
            return bool(kind == "additional_tools")  # `tool_set` reads those.
    return True


def _bad_item(at: int, item: Json) -> RequestError:
    kind = str(item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"))
    if kind in _ITEMS:
        return RequestError(f"input.{at}: An item of type {kind} needs {_ITEMS[kind]}.")
    advice = _RESEND if kind == "item_reference" else f"Use {', '.join(_ITEMS)}."
    return RequestError(f"input.{at}: Items of type {kind[:64]!r} are not implemented. {advice}")
