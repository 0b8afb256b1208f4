"""What a chat request's `tools` and `tool_choice` ask for."""

from engine._errors import RequestError
from engine._structured import StructuredOutputsParams
from engine.server.bodies import ChatBody, Tool
from engine.text.tool_calls import (
    FORMATS,
    LISTED,
    CallPiece,
    ToolCallParser,
    arguments_schema,
    listed_calls_grammar,
)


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
        functions = (tool.function for tool in body.tools)
        self._schemas = {f.name: arguments_schema(f.parameters) for f in functions}
        self.structure: StructuredOutputsParams | None = None
        """What forces the calls, if they are forced."""
        self.named: str | None = None
        self._format = None
        match body.tool_choice:
            case Tool(function=function):
                if function.name not in self._schemas:
                    raise RequestError(f"tool_choice names {function.name!r}. Add it to tools.")
                self.named = function.name
                self.structure = StructuredOutputsParams(json=self._schemas[function.name])
            case "required":
                if not body.tools:
                    raise RequestError('tool_choice "required" needs at least one of tools.')
                grammar = listed_calls_grammar(self._schemas, body.parallel_tool_calls)
                self._format, self.structure = LISTED, StructuredOutputsParams(grammar=grammar)
            case "auto" if body.tools and not has_structure:
                if parser is None:
                    raise RequestError(
                        'tool_choice "auto" needs a server started with --enable-auto-tool-choice '
                        'and --tool-call-parser. Without them, use "required" or name a tool.'
                    )
                self._format = FORMATS[parser]
        if self.structure and has_structure:
            raise RequestError("A forced tool call cannot also have a response format. Drop one.")

    def parser(self) -> ToolCallParser | NamedCall | None:
        if self.named:
            return NamedCall(self.named)
        return ToolCallParser(self._format, self._schemas) if self._format else None
