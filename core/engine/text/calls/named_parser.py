"""Finds calls that are a name and then arguments, in any format that `NamedCalls` describes."""

import re
from collections.abc import Mapping

from engine.text.calls.arguments import ElementReader, json_object, literal
from engine.text.calls.formats import Elements, Literals, NamedCalls
from engine.text.calls.parameters import Parameters
from engine.text.calls.pieces import MAX_CONTINUED_CHARACTERS, CallPiece, Pieces
from engine.text.scanner import Scan, Scanner, lines_of

_NAME, _MAX_NAME_LENGTH = re.compile(r"[\w.:/ -]*"), 300


class NamedCallParser:
    """Arguments are passed on as they come. What turns out to be no call is content."""

    def __init__(
        self,
        form: NamedCalls,
        tools: Mapping[str, Parameters],
        mixed: bool = True,
        forced: bool = False,
    ) -> None:
        """Unless `mixed`, calls come first or not at all. `forced` is as for `ElementReader`."""
        self._form, self._tools, self._forced = form, tools, forced
        self._mixed = mixed and form.mixed
        self._text, self._pieces = Scanner(), Pieces()
        self._spaces: list[str] = []
        """They end the content so far, and are dropped if only calls follow."""
        self._from_prompt = 0
        """Characters that are held back, but are no part of the output."""
        self._has_content = self._after_call = self._in_call = False
        self._scan = self._answer()

    def resume(self, continued: str) -> None:
        """Start after that text. A call that is open at its end is given whole."""
        _, pieces = self.push(continued[-MAX_CONTINUED_CHARACTERS:], last=False)
        self._pieces.calls = 0
        if self._in_call:
            self._pieces.begin_call(str(pieces[-1].name), pieces[-1].arguments)
        if self._after_call:
            self._spaces = []
        else:
            held = [*self._spaces, *(self._text.log or ()), self._text.unread]
            self._from_prompt = sum(map(len, held))

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """The new content, and the new pieces of calls."""
        self._text.feed(text, last)
        next(self._scan, None)
        return self._pieces.take()

    def _answer(self) -> Scan[None]:
        text, form = self._text, self._form
        starts = lines_of(form.opener, form.before_name)
        if self._mixed:
            while (yield from text.until(starts, self._add_content)):
                yield from self._calls()
        else:
            text.log = []
            spaces = yield from text.spaces()
            text.log = None
            self._add_content(spaces)
            while (yield from text.peek(*starts)) and (yield from self._calls()):
                pass
            yield from text.until((), self._add_content)
        if not self._after_call:
            self._release("")

    def _calls(self) -> Scan[bool]:
        """All that follow an opener. Returns whether each was a call."""
        text, form = self._text, self._form
        closers = lines_of(form.closer)
        separators = (*lines_of(form.after_call, form.joiner or ""), *closers)
        while True:
            text.log = read = list[str]()
            name = yield from self._header()
            text.log = None
            if name is None:
                self._add_content("".join(read))
                return False
            self._begin_call(name)
            yield from self._arguments(self._tools[name])
            self._in_call, is_closed = False, form.tags_per_call
            yield from text.spaces()
            while separator := (yield from text.take(*separators)):
                is_closed |= separator in closers
                yield from text.spaces()
            if is_closed:
                return True

    def _header(self) -> Scan[str | None]:
        """Reads up to the arguments, and gives the name if it is a tool's."""
        text, form = self._text, self._form
        yield from text.take(form.opener.strip())
        if not (yield from text.lines(form.before_name)):
            return None
        yield from text.spaces()
        name = (yield from text.run(_NAME, _MAX_NAME_LENGTH)).rstrip()
        if form.numbered:
            name = re.sub(r":\d+$", "", name.removeprefix("functions."))
        if name not in self._tools:
            return None
        if (yield from text.take(form.before_id)):
            yield from text.run(_NAME, _MAX_NAME_LENGTH)
        is_whole = yield from text.lines(form.after_name)
        if not isinstance(form.arguments, Elements):
            yield from text.spaces()
            bracket = form.arguments.brackets[0] if form.arguments else "{"
            is_whole = bool((yield from text.peek(bracket)))
        return name if is_whole else None

    def _arguments(self, parameters: Parameters) -> Scan[None]:
        text, form, out = self._text, self._form, self._pieces.add_arguments
        match form.arguments:
            case Elements() as elements:
                enders = form.after_call, form.closer, form.opener
                return ElementReader(text, out, elements, enders, self._forced).read(parameters)
            case Literals() as literals:
                return literal(text, out, literals)
        return json_object(text, out)

    def _begin_call(self, name: str) -> None:
        if not self._after_call:  # These will separate the content from any that follows the calls.
            self._spaces = ["".join(self._spaces) or "\n"] if self._has_content else []
        self._pieces.begin_call(name)
        self._after_call = self._in_call = True
        self._from_prompt = 0

    def _add_content(self, text: str) -> None:
        if shown := text.rstrip():
            self._release(shown)
            self._has_content, self._after_call = True, False
        self._spaces.append(text[len(shown) :])

    def _release(self, text: str) -> None:
        text, self._spaces = "".join(self._spaces) + text, []
        self._pieces.add_content(text[self._from_prompt :])
        self._from_prompt = max(0, self._from_prompt - len(text))
