"""The API's kinds of tools, all as the plain functions that a chat template knows."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from engine._errors import RequestError
from engine.server.api.fields import MAX_TOOLS, FailFastList, Function, RequestModel
from engine.server.transport.responding import Json

_Name = Annotated[str, Function.model_fields["name"]]


class FunctionTool(Function):
    type: Literal["function"]


class InputFormat(RequestModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(RequestModel):
    """It takes free text. The model sees a function whose one argument is that text."""

    type: Literal["custom"]
    name: _Name
    description: str | None = None
    format: InputFormat | None = None


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: FailFastList[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS
    )


class HostedTool(RequestModel):
    """OpenAI runs these itself. Codex always offers them, so they are skipped, not refused."""

    type: Literal["web_search", "web_search_preview", "image_generation"]


AnyTool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, Field(discriminator="type")]


class NamedChoice(RequestModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[NamedChoice] = Field(max_length=MAX_TOOLS)


ToolChoice = (
    Annotated[NamedChoice | AllowedTools, Field(discriminator="type")]
    | Literal["none", "auto", "required"]
)


def flat_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class OfferedTool:
    tool: FunctionTool | CustomTool
    namespace: str | None = None
    preface: str = ""
    """The namespace's description, which stands before that of its first tool."""

    def function(self) -> Json:
        tool = self.tool
        function = {
            "name": flat_name(tool.name, self.namespace),
            "description": "\n\n".join(filter(None, (self.preface, tool.description))) or None,
        }
        if isinstance(tool, FunctionTool):
            return function | {"parameters": tool.parameters, "strict": tool.strict}
        description = "The tool's input, as plain text."
        if (grammar := tool.format) and grammar.definition:
            syntax = grammar.syntax or "lark"
            description += f" It must match this {syntax} grammar:\n{grammar.definition}"
        properties = {"input": {"type": "string", "description": description}}
        schema = {"properties": properties, "required": ["input"], "additionalProperties": False}
        return function | {"parameters": {"type": "object", **schema}}


class ToolSet:
    """The tools of one request, by the names that the model calls them."""

    def __init__(self, tools: list[AnyTool], choice: ToolChoice) -> None:
        self.offered: dict[str, OfferedTool] = {}
        for tool in tools:
            if isinstance(tool, Namespace):
                for at, member in enumerate(tool.tools):
                    self._offer(OfferedTool(member, tool.name, "" if at else tool.description))
            elif not isinstance(tool, HostedTool):
                self._offer(OfferedTool(tool))
        self.choice = self._choose(choice)

        skipped = sorted({tool.type for tool in tools if isinstance(tool, HostedTool)})
        self.warnings = [
            f"This server has no {kind} tool, so none was offered." for kind in skipped
        ]
        for name, offered in self.offered.items():
            tool = offered.tool
            if isinstance(tool, CustomTool) and tool.format and tool.format.definition:
                self.warnings.append(f"The grammar of {name} is shown to the model, not enforced.")

    def functions(self) -> list[Json]:
        return [{"function": offered.function()} for offered in self.offered.values()]

    def _offer(self, new: OfferedTool) -> None:
        """A later definition of a tool replaces the earlier one."""
        name = flat_name(new.tool.name, new.namespace)
        if self.offered.get(name, new).namespace != new.namespace:
            raise RequestError(f"Two tools would both be named {name} for the model. Rename one.")
        self.offered[name] = new

    def _choose(self, choice: ToolChoice) -> str | Json:
        if isinstance(choice, str):
            return choice
        if isinstance(choice, NamedChoice):
            return {"function": {"name": self._find(choice)}}
        allowed = set(map(self._find, choice.tools))
        self.offered = {name: tool for name, tool in self.offered.items() if name in allowed}
        return choice.mode

    def _find(self, choice: NamedChoice) -> str:
        if (name := flat_name(choice.name, choice.namespace)) not in self.offered:
            raise RequestError(f"tool_choice names {name!r}. Add it to tools.")
        return name
