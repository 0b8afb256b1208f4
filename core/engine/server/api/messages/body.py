"""The request body, and its translation into a chat request."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from engine._errors import RequestError
from engine.server.api.completions.bodies import ChatBody
from engine.server.api.fields import MAX_TOOLS, FailFastList, Function, RequestModel
from engine.server.api.messages.signatures import omitted_thinking
from engine.server.api.translating import Conversation, TranslatedBody
from engine.server.errors import CodedError
from engine.server.transport.responding import Json
from engine.text.tokenizer import Tokenizer

# Coding agents begin the system prompt with this line. It differs from request to request, so the
# prefix cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"
# What each type of block must have. Other types are content, which the chat route validates.
_BLOCKS = {
    "thinking": "the role assistant, and thinking",
    "tool_use": "the role assistant, and id, name and an object as input",
    "tool_result": "the role user, tool_use_id, and text or a list of blocks as content",
}


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[dict[str, Any]]


class ClientTool(Function):
    parameters: dict[str, Any] = Field(alias="input_schema")

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        if (kind := fields.get("type")) not in (None, "custom"):
            raise RequestError(
                f"Tools of type {str(kind)[:64]!r} are not implemented. Describe the tool with "
                "name and input_schema, and run it in the client."
            )


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(RequestModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class JsonOutputFormat(RequestModel):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: str | None = None
    format: JsonOutputFormat | None = None


class CountTokensBody(TranslatedBody):
    """The fields that affect the prompt."""

    not_implemented: ClassVar[dict[str, str]] = {
        "mcp_servers": "Connect to them in the client, and send their tools.",
        "container": "This server runs no code. Leave it out.",
        "compaction": "Shorten the conversation in the client.",
        "resumption": "This server stores nothing: send the request again.",
    }

    messages: FailFastList[InputMessage]
    system: str | FailFastList[dict[str, Any]] = ""
    tools: FailFastList[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = None
    """The older place of `output_config.format`."""
    stop_sequences: FailFastList[str] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        if fields.get("thread"):
            # The SDK's tool runner asks for one by default, and retries without on this code.
            raise CodedError(
                "thread_unsupported_request",
                "thread is not implemented. This server stores nothing: send all messages.",
            )
        super()._refuse_unimplemented(fields)

    def as_chat(self, tokenizer: Tokenizer, max_tokens: int | None = None) -> ChatBody:
        conversation = Conversation(tokenizer)
        _add_message(conversation, "system", self.system, "system")
        for at, message in enumerate(self.messages):
            _add_message(conversation, message.role, message.content, f"messages.{at}.content")
        conversation.prefill()

        effort, variables = self.output_config.effort, self.chat_template_kwargs
        if self.thinking and self.thinking.type in ("enabled", "adaptive"):
            variables = {"enable_thinking": True} | variables
        elif self.thinking:
            effort = "none"
        output_format = self.output_config.format or self.output_format
        return self._chat_body(
            conversation,
            max_tokens=max_tokens,
            stop=self.stop_sequences,
            tools=[{"function": tool.model_dump()} for tool in self.tools],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=effort,
            chat_template_kwargs=variables,
            response_format=output_format
            and {"type": "json_schema", "json_schema": {"schema": output_format.definition}},
        )

    def _tool_choice(self) -> str | Json:
        kind, name = self.tool_choice.type, self.tool_choice.name
        if kind != "tool":
            return "required" if kind == "any" else kind
        if not any(tool.name == name for tool in self.tools):
            raise RequestError("tool_choice of type tool needs the name of one of tools.")
        return {"function": {"name": name}}


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)

    def warnings(self) -> list[str]:
        """For unsupported fields that agents always send. A 400 would lock those agents out."""
        warnings = []
        if self.thinking and self.thinking.budget_tokens is not None:
            warnings.append("thinking.budget_tokens is not enforced. Only max_tokens is.")
        if (self.model_extra or {}).get("context_management"):
            warnings.append("context_management has no effect. The model saw every message.")
        return warnings


def _add_message(
    conversation: Conversation, role: str, content: str | list[Json], where: str
) -> None:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for at, block in enumerate(blocks):
        match role, block:
            case "system", {"type": "text", "text": str(text)}:
                if text.startswith(_BILLING_HEADER):
                    text = text.partition("\n")[2]
                if text:
                    conversation.add_content(role, text)
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                conversation.add_reasoning(text or omitted_thinking(block.get("signature")))
            case _, {"type": "redacted_thinking"}:
                pass  # Only Anthropic's models can read it.
            case "assistant", {
                "type": "tool_use",
                "id": str(call_id),
                "name": str(name),
                "input": dict(arguments),
            }:
                conversation.add_tool_call(call_id, name, json.dumps(arguments, ensure_ascii=False))
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)} if isinstance(
                block.get("content"), str | list | None
            ):
                conversation.add_tool_result(call_id, _result_parts(block))
            case _, {"type": str(kind)} if kind in _BLOCKS:
                raise RequestError(f"{where}.{at}: A block of type {kind} needs {_BLOCKS[kind]}.")
            case _:
                conversation.add_content(role, [block])


def _result_parts(block: Json) -> list[Any]:
    content = block.get("content") or []
    parts = [content] if isinstance(content, str) else list(map(_without_reference, content))
    # No chat template has a place for the flag.
    return ["Error:", *parts] if block.get("is_error") else parts


def _without_reference(part: Any) -> Any:
    """Deferred tools are offered from the start, so a reference to one is only its name."""
    match part:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
    return part
