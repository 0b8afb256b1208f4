"""What a chat request's `tools` and `tool_choice` ask for."""

from typing import Any

from engine._errors import RequestError
from engine._structured import StructuredOutputsParams
from engine.server.bodies import ChatBody, Tool
from engine.text.call_formats import (
    FORMATS,
    LISTED,
    CallFormat,
    arguments_schema,
    listed_calls_grammar,
    own_calls_grammar,
)
from engine.text.schemas import enforceable
from engine.text.tokenizer import Tokenizer
from engine.text.tool_calls import CallPiece, ToolCallParser


class NamedCall:
    """Reads like a `ToolCallParser` where the whole answer is the arguments of one known tool."""

    def __init__(self, name: str) -> None:
        self._name, self.calls = name, 0

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        if not text:
            return "", []
        piece, self.calls = CallPiece(0, None if self.calls else self._name, text), 1
        return "", [piece]


class ToolUse:
    def __init__(self, body: ChatBody, parser: str | None, has_structure: bool) -> None:
        self._functions = {tool.function.name: tool.function for tool in body.tools}
        self._several, self._has_structure = body.parallel_tool_calls, has_structure
        self.structure: StructuredOutputsParams | None = None
        """What forces the calls, if they are forced."""
        self.named: str | None = None
        self.own_format: CallFormat | None = None
        """How the model writes calls, if it decides by itself."""
        self.unenforced: list[str] = []
        match body.tool_choice:
            case Tool(function=function):
                if function.name not in self._functions:
                    raise RequestError(f"tool_choice names {function.name!r}. Add it to tools.")
                self.named = function.name
                self.structure = StructuredOutputsParams(
                    json=self._schemas([self.named])[self.named]
                )
            case "required":
                if not body.tools:
                    raise RequestError('tool_choice "required" needs at least one of tools.')
                grammar = listed_calls_grammar(self._schemas(list(self._functions)), self._several)
                self.structure = StructuredOutputsParams(grammar=grammar)
            case "auto" if body.tools and parser:
                self.own_format = FORMATS[parser]
            case "auto" if body.tools and not has_structure:
                raise RequestError(
                    'tool_choice "auto" needs a server started with --enable-auto-tool-choice '
                    'and --tool-call-parser. Without them, use "required" or name a tool.'
                )
        if self.structure and has_structure:
            raise RequestError("A forced tool call cannot also have a response format. Drop one.")

    def alternative(self, tokenizer: Tokenizer) -> str | None:
        """The grammar of the calls that the model may make in place of a structured answer."""
        if not (self.own_format and self._has_structure):
            return None
        return own_calls_grammar(self.own_format, self._functions, self._several, tokenizer)

    def parser(self, continued: str) -> ToolCallParser | NamedCall | None:
        """`continued` is the answer so far, which is in the prompt."""
        if self.named:
            return NamedCall(self.named)
        if self.structure:
            return ToolCallParser(LISTED, set(self._functions))
        if self.own_format is None:
            return None
        parser = ToolCallParser(self.own_format, set(self._functions), not self._has_structure)
        if not self._has_structure:  # A grammar begins with the output.
            parser.resume(continued)
        return parser

    def _schemas(self, names: list[str]) -> dict[str, Any]:
        schemas = {name: arguments_schema(self._functions[name].parameters) for name in names}
        StructuredOutputsParams(json=schemas)  # Checks their size, before any work on them.
        for name in names:
            strict = bool(self._functions[name].strict)
            schemas[name], dropped = enforceable(schemas[name], strict=strict, name=f"{name}#")
            self.unenforced += dropped
        return schemas
