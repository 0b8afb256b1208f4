"""Turns a call's arguments into JSON as they come. Where the text breaks off, so does the JSON."""

import json
import re
import sys
from contextlib import suppress

from engine.text.calls.formats import Elements, Literals
from engine.text.calls.parameters import Parameters
from engine.text.scanner import Scan, Scanner, Sink, lines_of

_CONSTANTS = {
    **dict.fromkeys(["true", "True"], ("boolean", "true")),
    **dict.fromkeys(["false", "False"], ("boolean", "false")),
    **dict.fromkeys(["null", "None"], ("null", "null")),
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = tuple("\\\"'/bfnrt\n")
_HEX = re.compile("[0-9a-fA-F]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_PYTHON_QUOTES = ('"""', "'''", '"', "'")
_BRACKETS = {"{": ("{", "}"), "[": ("[", "]"), "(": ("[", "]")}
_AFTER_VALUE = (",", ":", "}", "]", ")")
# A longer value that may be a string is taken for one, so that it can be streamed.
_MAX_NUMBER_LENGTH = 32


def json_object(text: Scanner, out: Sink) -> Scan[None]:
    """Passes it on as it is. It ends early if the model goes straight to a closing tag."""
    depth = 0
    while (yield from text.until(("{", "}", '"', "<"), out)) not in ("", "<"):
        mark = yield from text.take("{", "}", '"')
        out(mark)
        depth += (mark == "{") - (mark == "}")
        if depth == 0:
            return
        while mark == '"' and (yield from text.until(('"', "\\"), out)):
            out(special := (yield from text.take('"', "\\", '\\"', "\\\\")))
            if special == '"':
                break


def literal(text: Scanner, out: Sink, form: Literals | None = None) -> Scan[None]:
    """One value, in JSON's syntax, Python's or the format's. With a format, it is the arguments."""
    own_quote = form.quote if form else ""
    closers: list[str] = []
    comma = ""
    while True:
        yield from text.spaces()
        mark = yield from text.take(own_quote, *_PYTHON_QUOTES, *_BRACKETS, *_AFTER_VALUE, "=")
        if mark == ",":
            comma = ", "  # It waits, since Python allows one before a closing bracket.
            continue
        if mark in ("}", "]", ")"):
            out(closers.pop() if closers else mark)
        elif mark in (":", "="):
            out(": ")
        elif mark in _BRACKETS:
            opener, closer = _BRACKETS["{"] if form and not closers else _BRACKETS[mark]
            out(comma + opener)
            closers.append(closer)
        elif mark:
            out(comma + '"')
            yield from (_raw_string if mark == own_quote else _python_string)(text, out, mark)
        elif word := (yield from text.text_until(*_AFTER_VALUE, "=", "<", "\n")).strip():
            is_key = closers and (yield from text.peek(":", "="))
            out(comma + (_quoted(word) if is_key else _scalar(word, frozenset())))
        else:
            return
        comma = ""
        if not closers:
            return


def _raw_string(text: Scanner, out: Sink, quote: str) -> Scan[None]:
    if (yield from text.until((quote,), lambda part: out(_escaped(part)))):
        yield from text.take(quote)
        out('"')


def _python_string(text: Scanner, out: Sink, quote: str) -> Scan[None]:
    while (yield from text.until((quote, "\\"), lambda part: out(_escaped(part)))):
        if (yield from text.take(quote, "\\")) == "\\":
            out((yield from _escape(text)))
            continue
        # Some templates show the model quotes that are not escaped, as in 'it's'.
        spaces = yield from text.spaces()
        if (yield from text.peek(*_AFTER_VALUE, "</")) or text.at_end:
            return out('"')
        out(_escaped(quote + spaces))


def _escape(text: Scanner) -> Scan[str]:
    """What follows a backslash, as JSON has it."""
    kind = yield from text.take(*_ESCAPES, *_HEX_DIGITS)
    if kind not in _HEX_DIGITS:
        return {"'": "'", "\n": "", "": "\\\\"}.get(kind, "\\" + kind)
    digits = yield from text.run(_HEX, _HEX_DIGITS[kind])
    if len(digits) < _HEX_DIGITS[kind] or int(digits, 16) > sys.maxunicode:
        return "\\\\" + kind + digits
    return json.dumps(chr(int(digits, 16)))[1:-1]


class ElementReader:
    """Reads XML-style arguments."""

    def __init__(
        self, text: Scanner, out: Sink, form: Elements, enders: tuple[str, ...], forced: bool
    ) -> None:
        """`enders` may follow the last argument. If `forced`, a grammar enforces the schema."""
        self._text, self._out, self._form, self._forced = text, out, form, forced
        (self._closer,) = lines_of(form.after_value)
        self._followers = (form.before_key, *lines_of(*enders))
        self._closers = (self._closer, form.padding + self._closer)
        # Models that put each tag on its own line sometimes forget a closing one.
        forgets = form.padding and not forced
        self._unclosed = (form.padding + form.before_key, form.padding + "".join(enders[:2]))
        self._unclosed = self._unclosed if forgets else ("", "")

    def read(self, parameters: Parameters) -> Scan[None]:
        text, form, comma = self._text, self._form, ""
        after_key, *before_value = lines_of(form.after_key)
        self._out("{")
        yield from text.spaces()
        while (yield from text.take(form.before_key)):
            key = (yield from text.text_until(after_key, form.after_json_key)).strip()
            if not (mark := (yield from text.take(after_key, form.after_json_key))):
                return
            yield from text.lines("\n".join(before_value))
            yield from text.take(form.padding)
            self._out(f"{comma}{_quoted(key)}: ")
            if not (yield from self._value(parameters, key, mark)):
                return
            comma = ", "
        if not text.at_end:
            self._out("}")

    def _value(self, parameters: Parameters, key: str, mark: str) -> Scan[bool]:
        """Returns whether the value was complete."""
        types = parameters.types(key)
        if self._form.after_json_key:
            types = frozenset(["string"] if mark == self._form.after_key else ["object"])
        elif self._forced and not parameters.is_text(key):
            types = frozenset(["object"])
        if types and "string" not in types:
            yield from self._text.spaces()
            if (yield from self._text.peek("{", "[", '"')):
                yield from literal(self._text, self._out)
                # Anything else in the element is passed on too, and so the JSON is not valid.
                return (yield from self._until_closed(lambda s: self._out("".join(s.split()))))
        value = _Value(self._out, types)
        if is_whole := (yield from self._until_closed(value.add)):
            value.close()
        return is_whole

    def _until_closed(self, sink: Sink) -> Scan[bool]:
        """A closing tag that no other tag follows is a part of the value."""
        text = self._text
        while tag := (yield from text.until((*self._closers, *self._unclosed), sink)):
            passed = (yield from text.take(*self._closers)) + (yield from text.spaces())
            if tag in self._unclosed or (yield from text.peek(*self._followers)) or text.at_end:
                return True
            # Its whitespace may end in the padding before the real closing tag.
            if (yield from text.peek(self._closer)):
                passed = passed.removesuffix(self._form.padding)
            sink(passed)
        return False


class _Value:
    """Bare text. It is held back for as long as it may be something else than a string."""

    def __init__(self, out: Sink, types: frozenset[str]) -> None:
        self._out, self._types = out, types
        self._held: list[str] | None = []
        self._buffer_left = 0 if types == {"string"} else _MAX_NUMBER_LENGTH
        if types and "string" not in types:
            self._buffer_left = sys.maxsize

    def add(self, text: str) -> None:
        if self._held is None:
            self._out(_escaped(text))
            return
        if not self._held and text[0] in "{[" and self._may_nest():
            self._buffer_left = sys.maxsize
        self._held.append(text)
        self._buffer_left -= len(text)
        if self._buffer_left < 0:
            self._out('"' + _escaped("".join(self._held)))
            self._held = None

    def close(self) -> None:
        self._out('"' if self._held is None else _scalar("".join(self._held), self._types))

    def _may_nest(self) -> bool:
        return not self._types or bool(self._types & {"array", "object"})


def _scalar(text: str, types: frozenset[str]) -> str:
    """As a string, unless it reads as another type that is allowed."""
    bare = text.strip()
    kind, value = _CONSTANTS.get(bare, ("", bare))
    if number := _NUMBER.fullmatch(bare):
        kind = "integer" if "integer" in types and not any(number.groups()[1:]) else "number"
    elif bare.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            kind = "array" if isinstance(json.loads(bare), list) else "object"
    return value if kind and (kind in types or "string" not in types) else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _quoted(text)[1:-1]
