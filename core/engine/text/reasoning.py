"""Tells a model's `<think>` text from its answer."""

from enum import Enum, auto

from engine.text.stops import StopStrings

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Where an output stands at its start."""

    OFF = auto()
    POSSIBLE = auto()
    """It is reasoning if it begins with the opening tag."""
    OPEN = auto()
    """It is reasoning up to the closing tag."""

    @classmethod
    def after(cls, prompt: str, parser: str | None) -> "Thinking":
        ending = prompt.rstrip()
        if parser is None or ending.endswith(CLOSE):
            return cls.OFF
        # DeepSeek R1 always thinks, and often leaves out the opening tag.
        return cls.OPEN if ending.endswith(OPEN) or parser == "deepseek_r1" else cls.POSSIBLE


class ReasoningSplitter:
    """The result does not depend on how the text is cut into pieces."""

    def __init__(self, thinking: Thinking) -> None:
        self._start: str | None = None if thinking is Thinking.OFF else ""
        self._reasoning = thinking is Thinking.OPEN
        self._close = StopStrings([CLOSE], include_in_output=False)
        self._in_gap = False

    def push(self, piece: str, last: bool) -> tuple[str, str]:
        """What is new of the reasoning, and of the answer."""
        if self._start is not None:
            piece = self._start = self._start + piece
            bare = piece.lstrip()
            if bare.startswith(OPEN):
                self._reasoning, piece = True, bare.removeprefix(OPEN)
            elif OPEN.startswith(bare) and not last:
                return "", ""
            self._start = None
        reasoning = ""
        if self._reasoning:
            reasoning = self._close.push(piece)
            if not self._close.matched:
                return reasoning + (self._close.flush() if last else ""), ""
            self._reasoning, self._in_gap, piece = False, True, self._close.after_match
        if self._in_gap:
            piece = piece.lstrip("\n")
            self._in_gap = not piece
        return reasoning, piece
