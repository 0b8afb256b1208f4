"""Finds calls that are JSON objects, in any format that `JsonCalls` describes."""

import json
import re
from collections.abc import Collection

from engine.text.calls.formats import JsonCalls
from engine.text.calls.pieces import MAX_CONTINUED_CHARACTERS, CallPiece, Pieces

_FIRST_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')
_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class JsonCallParser:
    """Reads a character at a time, so the result does not depend on how the text is cut.

    Arguments are passed on as they come. What turns out to be no call is passed on as content.
    After prose, a call with no tag counts only if it ends its line, and is held back until then.
    """

    def __init__(self, form: JsonCalls, tool_names: Collection[str], mixed: bool = True) -> None:
        """Unless `mixed`, an answer is either calls or content."""
        self._form, self._tool_names, self._mixed = form, tool_names, mixed
        self._pieces = Pieces()
        self._held = ""
        """Whitespace and tags that may lead up to a call, and the text of `_unconfirmed`."""
        self._tag = ""
        """The end of `_held`, while it is the beginning of a tag."""
        self._unconfirmed: list[tuple[str, str]] = []
        self._gap = ""
        """The separator between the content before the calls and that after them."""
        self._from_prompt = 0
        """Characters that are held back, but are no part of the output."""
        self._has_content = self._after_call = self._tagged = False
        self._object: _JsonObject | None = None
        self._named = self._in_arguments = self._is_content = False

    def resume(self, continued: str) -> None:
        """Start after that text. A call that is open at its end is given whole."""
        _, pieces = self.push(continued[-MAX_CONTINUED_CHARACTERS:], last=False)
        self._pieces.calls, self._unconfirmed = 0, []
        if self._named:
            self._pieces.begin_call(str(pieces[-1].name), pieces[-1].arguments)
        elif not self._after_call:
            self._from_prompt = len(self._held + self._held_object())
        self._gap = ""

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """The new content, and the new pieces of calls."""
        for character in text:
            if self._has_content and not self._mixed:
                self._pieces.add_content(character)
                continue
            if self._object and self._named and character == "<" and not self._object.in_string:
                self._end_call()  # The model went straight to its closing tag.
            if self._object is None:
                self._between_calls(character)
            else:
                self._within_object(self._object, character)
        if last and not self._named:
            if self._object is None:
                self._confirm()
            self._release(self._held_object())
        return self._pieces.take()

    def _between_calls(self, character: str) -> None:
        form, tag = self._form, self._tag + character
        follows_call = self._after_call or self._unconfirmed
        tags = (form.opener, *form.separators) if follows_call else (form.opener,)
        may_open = self._tagged or form.untagged or (form.listed and self._after_call)
        if form.listed and (self._tagged or form.untagged):
            tags += ("[",)
        if any(whole.startswith(tag) for whole in tags):
            self._held += character
            self._tag = "" if tag in tags else tag
            self._tagged |= tag == form.opener
        elif self._tag:
            self._release("")
            self._between_calls(character)
        elif character.isspace():
            if character == "\n" and not self._tagged:
                self._confirm()
            self._held += character
        elif character == "{" and may_open:
            if self._tagged:
                self._confirm()
            self._object = _JsonObject()
        else:
            self._release(character)

    def _within_object(self, call: "_JsonObject", character: str) -> None:
        depth_before = call.depth
        call.push(character)
        in_prose = self._has_content and not (self._tagged or self._after_call)
        if self._is_content:
            self._release(character)
            if call.depth == 0:
                self._object, self._is_content = None, False
        elif self._in_arguments:
            self._pieces.add_arguments(character)
            self._in_arguments = call.depth > 1
        elif self._named:
            if call.depth == 0:
                self._end_call()
        elif (in_prose or not self._mixed) and not call.may_be_call():
            # Content. Other JSON is followed to its end, since no part of it is a call.
            self._is_content = '"' in call.text
            if self._is_content:
                self._release(call.text)
            else:
                self._object = None
                self._release(call.text[:-1])
                self._between_calls(character)
        elif call.depth == 0:
            self._take_whole(call.text, in_prose)
        elif call.depth > depth_before == 1 and not (in_prose or call.has_nested):
            call.has_nested = True
            self._take_header(call.text)

    def _take_header(self, text: str) -> None:
        if (header := _HEADER.fullmatch(text)) and header[1] in self._tool_names:
            self._pieces.begin_call(header[1], "{")
            self._named = self._in_arguments = True

    def _take_whole(self, text: str, in_prose: bool) -> None:
        """A call that follows prose, has its keys in another order, or has no arguments."""
        self._object = None
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            call = {}
        name, given = call.get("name"), call.get("arguments") or call.get("parameters") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        is_call = isinstance(name, str) and name in self._tool_names
        if is_call and not in_prose:
            self._pieces.begin_call(name, arguments)
            self._end_call()
        elif is_call and call.keys() & {"arguments", "parameters"}:
            self._unconfirmed.append((name, arguments))
            self._held += text
        else:
            self._release(text)

    def _confirm(self) -> None:
        if self._unconfirmed:
            for name, arguments in self._unconfirmed:
                self._pieces.begin_call(name, arguments)
            tagged = self._tagged
            self._end_call()
            self._unconfirmed, self._tagged = [], tagged

    def _end_call(self) -> None:
        if self._has_content and not self._after_call:
            self._gap = self._held[: -len(self._held.lstrip()) or None] or "\n"
        self._object, self._held, self._tag, self._from_prompt = None, "", "", 0
        self._named = self._in_arguments = self._tagged = False
        self._after_call = True

    def _held_object(self) -> str:
        return self._object.text if self._object and not self._is_content else ""

    def _release(self, text: str) -> None:
        held = self._held
        if self._after_call:  # Whitespace and separators go with the call.
            held = held[held.find(self._form.opener) :] if self._tagged else self._tag
        if text := held + text:
            self._pieces.add_content(self._gap + text[self._from_prompt :])
            self._has_content = True
        self._held = self._tag = self._gap = ""
        self._unconfirmed, self._from_prompt = [], 0
        self._after_call = self._tagged = False


def is_truncated(arguments: str) -> bool:
    """Whether the arguments end before their object closes."""
    followed = _JsonObject()
    for character in arguments[1:]:
        followed.follow(character)
    return arguments.startswith("{") and followed.depth > 0


class _JsonObject:
    """Follows an object's nesting from its opening brace."""

    def __init__(self) -> None:
        self._characters, self.depth = ["{"], 1
        self._first_key = ""
        self.in_string = self.has_nested = self._escaped = False

    @property
    def text(self) -> str:
        return "".join(self._characters)

    def may_be_call(self) -> bool:
        """By as much of its first key as has come."""
        return any(key.startswith(self._first_key) for key in _FIRST_KEYS)

    def push(self, character: str) -> None:
        self._characters.append(character)
        if self._first_key not in _FIRST_KEYS and self.may_be_call():
            self._first_key = (self._first_key + character).lstrip()
        self.follow(character)

    def follow(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")
