"""What a chat request's `tools` and `tool_choice` ask for."""

import copy
from typing import Any

from engine._errors import RequestError
from engine._structured import StructuredOutputsParams
from engine.server.api.completions.bodies import ChatBody
from engine.server.api.fields import Tool
from engine.text.calls.formats import FORMATS, JSON_LIST, CallFormat, JsonCalls
from engine.text.calls.grammars import any_arguments_grammar, arguments_schema, forced_calls_grammar
from engine.text.calls.json_parser import JsonCallParser
from engine.text.calls.named_parser import NamedCallParser
from engine.text.calls.parameters import Parameters
from engine.text.calls.pieces import CallPiece
from engine.text.schemas import enforceable
from engine.text.tokenizer import Tokenizer


class BareArguments:
    """The parser for an output that is only the arguments of one named tool."""

    def __init__(self, name: str) -> None:
        self._name: str | None = name

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        if not text:
            return "", []
        piece, self._name = CallPiece(0, self._name, text), None
        return "", [piece]


CallParser = JsonCallParser | NamedCallParser | BareArguments


class ToolUse:
    def __init__(
        self, body: ChatBody, parser: str | None, has_structure: bool, tokenizer: Tokenizer
    ) -> None:
        self._functions = {tool.function.name: tool.function for tool in body.tools}
        self._schemas = {n: arguments_schema(f.parameters) for n, f in self._functions.items()}
        self._has_structure = has_structure
        self.form: CallFormat | None = None
        """How the model writes its calls."""
        self.structure: StructuredOutputsParams | None = None
        """The grammar that forces calls, if tool_choice does."""
        self.alternative: str | None = None
        """The grammar of the calls that the model may make in place of a structured answer."""
        self.named: str | None = None
        self.unenforced: list[str] = []
        native, parallel = FORMATS[parser] if parser else None, body.parallel_tool_calls
        match body.tool_choice:
            case Tool(function=function):
                if function.name not in self._functions:
                    raise RequestError(f"tool_choice names {function.name!r}. Add it to tools.")
                self.named = function.name
                self._force([self.named], native, False, tokenizer)
            case "required":
                if not body.tools:
                    raise RequestError('tool_choice "required" needs at least one of tools.')
                self._force(list(self._functions), native, parallel, tokenizer)
            case "auto" if body.tools and native:
                self.form = native
                if has_structure:
                    self.alternative = any_arguments_grammar(
                        native, self._functions, parallel, tokenizer
                    )
            case "auto" if body.tools and not has_structure:
                raise RequestError(
                    'tool_choice "auto" needs a server started with --enable-auto-tool-choice. '
                    'Without it, use "required" or name a tool.'
                )

    def parsers(self, count: int, continued: str) -> list[CallParser | None]:
        """One for each choice. `continued` is the answer so far, which is in the prompt."""
        if self.form is None:
            return [BareArguments(self.named) if self.named else None for _ in range(count)]
        is_forced, mixed = self.structure is not None, not self._has_structure
        if is_forced or not mixed:
            continued = ""  # A grammar starts at the output, so no call continues from the prompt.
        if isinstance(self.form, JsonCalls):
            first = JsonCallParser(self.form, set(self._schemas), mixed)
            first.resume(continued)
            return [copy.deepcopy(first) for _ in range(count)]
        tools = {name: Parameters(schema) for name, schema in self._schemas.items()}
        parsers = [NamedCallParser(self.form, tools, mixed, is_forced) for _ in range(count)]
        for parser in parsers:
            parser.resume(continued)
        return [*parsers]

    def _force(
        self, names: list[str], native: CallFormat | None, parallel: bool, tokenizer: Tokenizer
    ) -> None:
        if self._has_structure:
            raise RequestError("A forced tool call cannot also have a response format. Drop one.")
        self._schemas = self._enforceable(names)
        form, grammar = forced_calls_grammar(
            native or JSON_LIST, self._schemas, parallel, tokenizer
        )
        if form is JSON_LIST and self.named:
            self.structure = StructuredOutputsParams(json=self._schemas[self.named])
        else:
            self.form, self.structure = form, StructuredOutputsParams(grammar=grammar)

    def _enforceable(self, names: list[str]) -> dict[str, Any]:
        schemas = {name: self._schemas[name] for name in names}
        StructuredOutputsParams(json=schemas)  # Checks their size, before any work on them.
        for name in names:
            strict = bool(self._functions[name].strict)
            schemas[name], dropped = enforceable(schemas[name], strict=strict, name=f"{name}#")
            self.unenforced += dropped
        return schemas
