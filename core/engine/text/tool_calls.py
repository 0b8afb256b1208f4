"""Tool calls in a model's text: the grammar that forces them, and the parser that finds them."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from engine.text.grammar import JSON_STYLE


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. Formats differ in what surrounds it."""

    opener: str
    """The tag before a call."""
    untagged: bool
    """Whether an answer may begin with a call that has no tag."""
    separators: tuple[str, ...]
    """What may stand between and after calls."""


FORMATS = {
    "hermes": CallFormat("<tool_call>", untagged=False, separators=("</tool_call>",)),
    "llama3_json": CallFormat("<|python_tag|>", untagged=True, separators=(";", ",")),
}
LISTED = CallFormat("[", untagged=True, separators=(",", "]"))
"""What `listed_calls_grammar` produces."""

_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


def arguments_schema(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    no_arguments = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(parameters or no_arguments)}


def listed_calls_grammar(schemas: Mapping[str, Mapping[str, Any]], several: bool) -> str:
    """A JSON list of calls. Each schema is a document of its own, so that its `$ref`s hold."""
    calls = []
    for name, schema in schemas.items():
        header = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
        calls.append(f'{header} %json {json.dumps({**schema, "x-guidance": JSON_STYLE})} "}}"')
    more = '(", " call)*' if several else ""
    return f'start: "[" call {more} "]"\ncall: ' + "\n    | ".join(calls)


@dataclass
class CallPiece:
    index: int
    name: str | None
    """Given in a call's first piece."""
    arguments: str = ""


class ToolCallParser:
    """Reads a character at a time, so the result does not depend on how the text is cut.

    Arguments are passed on as they come. What turns out to be no call is passed on as content.
    """

    def __init__(self, form: CallFormat, tool_names: Collection[str]) -> None:
        self._form, self._tool_names = form, tool_names
        self.calls = 0
        self._content = ""
        self._pieces: list[CallPiece] = []
        self._held = ""
        """Whitespace and tags that may lead up to a call."""
        self._tag = ""
        """The end of `_held`, while it is the beginning of a tag."""
        self._at_start, self._after_call = True, False
        self._object: _JsonObject | None = None
        self._named = self._in_arguments = False

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """What is new of the content, and of the calls."""
        for character in text:
            if self._object and self._named and character == "<" and self._object.lacks_only_end:
                self._within_call(self._object, "}")  # The model went straight to its closing tag.
            if self._object is None:
                self._between_calls(character)
            else:
                self._within_call(self._object, character)
        if last and not self._named:
            self._release(self._object.text if self._object else "")
        new = self._content, self._pieces
        self._content, self._pieces = "", []
        return new

    def _between_calls(self, character: str) -> None:
        form = self._form
        tags = (form.opener, *form.separators) if self._after_call else (form.opener,)
        if any(tag.startswith(self._tag + character) for tag in tags):
            self._held += character
            self._tag = "" if self._tag + character in tags else self._tag + character
        elif self._tag:
            self._release("")
            self._between_calls(character)
        elif character.isspace():
            self._held += character
        elif character == "{" and (
            form.opener in self._held or (form.untagged and (self._at_start or self._after_call))
        ):
            self._object = _JsonObject()
        else:
            self._release(character)

    def _within_call(self, call: "_JsonObject", character: str) -> None:
        depth_before = call.depth
        call.push(character)
        if self._in_arguments:
            self._add_arguments(character)
            self._in_arguments = call.depth > 1
        elif call.depth > depth_before == 1 and (name := self._name_in_header(call.text)):
            self._begin_call(name, "{")
            self._named = self._in_arguments = True
        elif call.depth == 0:
            is_call = self._named or self._take_whole(call.text)
            self._object, self._named = None, False
            if is_call:
                self._held, self._after_call = "", True
            else:
                self._release(call.text)

    def _name_in_header(self, text: str) -> str | None:
        header = _HEADER.fullmatch(text)
        return header[1] if header and header[1] in self._tool_names else None

    def _take_whole(self, text: str) -> bool:
        """A call whose keys came in another order, or that has no arguments."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments") or call.get("parameters") or {}
        if not isinstance(name, str) or name not in self._tool_names:
            return False
        self._begin_call(name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        return True

    def _begin_call(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.calls, name, arguments))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append(CallPiece(self.calls - 1, None))
        self._pieces[-1].arguments += text

    def _release(self, text: str) -> None:
        self._content += (self._tag if self._after_call else self._held) + text
        self._held = self._tag = ""
        self._at_start = self._after_call = False


class _JsonObject:
    """Follows an object's nesting from its opening brace."""

    def __init__(self) -> None:
        self.text, self.depth = "{", 1
        self._in_string = self._escaped = False

    @property
    def lacks_only_end(self) -> bool:
        return self.depth == 1 and not self._in_string

    def push(self, character: str) -> None:
        self.text += character
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")
