"""Tells a model's reasoning from its answer."""

from dataclasses import dataclass

from engine.text.call_formats import CallFormat
from engine.text.stops import StopStrings


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    implied: bool = False
    """Whether the model always reasons, and may leave out the opener."""

    def start(self, prompt: str, continued: str = "") -> "Thinking | None":
        """None if the output is all answer. `continued` is the message that the prompt ends in."""
        ending, continued = prompt.rstrip(), continued.strip()
        if continued:
            before = ending.removesuffix(continued).rstrip()
            opened = continued.startswith(self.opener) or before.endswith(self.opener)
            return Thinking(self, is_open=True) if opened and self.closer not in continued else None
        if ending.endswith(self.closer):
            return None
        return Thinking(self, is_open=self.implied or ending.endswith(self.opener))


REASONING_FORMATS = {
    "deepseek_r1": ReasoningFormat("<think>", "</think>", implied=True),
    "qwen3": ReasoningFormat("<think>", "</think>"),
}


@dataclass(frozen=True)
class Thinking:
    """Where an output stands at its start."""

    form: ReasoningFormat
    is_open: bool
    """If not, the output has reasoning only if it begins with the opener."""


class ReasoningSplitter:
    """The result does not depend on how the text is cut into pieces."""

    def __init__(self, thinking: Thinking, calls: CallFormat | None = None) -> None:
        self._opener, self._calls = thinking.form.opener, calls
        self._start: str | None = ""
        self.is_reasoning = thinking.is_open
        self._close = StopStrings([thinking.form.closer], include_in_output=False)
        self._call = StopStrings([calls.opener] if calls else [], include_in_output=False)
        self._from_call: list[str] = []
        """It is reasoning if the closer still comes, and else the answer."""
        self._in_gap = False

    @property
    def is_answering(self) -> bool:
        return self._start is None and not self.is_reasoning

    def push(self, piece: str) -> tuple[str, str]:
        """What is new of the reasoning, and of the answer."""
        if self._start is not None:
            piece = self._start = self._start + piece
            bare = piece.lstrip()
            if bare.startswith(self._opener):
                self.is_reasoning, piece = True, bare.removeprefix(self._opener)
            elif self._opener.startswith(bare):
                return "", ""
            self._start = None
        reasoning = ""
        if self.is_reasoning:
            reasoning = self._until_call(self._close.push(piece))
            if not self._close.matched:
                return reasoning, ""
            reasoning += self._held()
            self.is_reasoning, self._in_gap, piece = False, True, self._close.after_match
        if self._in_gap:
            piece = piece.lstrip("\n")
            self._in_gap = not piece
        return reasoning, piece

    def flush(self, cut_short: bool) -> tuple[str, str]:
        """What was held back. A call in reasoning that was cut short may be a mere draft."""
        if not self.is_reasoning:
            return "", self._start or ""
        text = self._until_call((self._start or "") + self._close.flush()) + self._held()
        at = self._calls.find(text) if self._calls and not cut_short else len(text)
        return text[:at], text[at:]

    def _until_call(self, text: str) -> str:
        if self._from_call:
            self._from_call.append(text)
            return ""
        text = self._call.push(text)
        if self._call.matched:
            self._from_call = [self._call.matched, self._call.after_match]
        return text

    def _held(self) -> str:
        held, self._from_call = self._call.flush() + "".join(self._from_call), []
        return held
