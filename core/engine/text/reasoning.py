"""Reasoning parsers: they split a model's reasoning from its answer."""

from dataclasses import dataclass, replace

from engine.text import harmony
from engine.text.calls.formats import CallFormat
from engine.text.stops import StopStrings


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    implied: bool = False
    """Whether the model always reasons, and may leave out the opener."""
    alternative_tags: tuple[str, str] | None = None
    """Another opener and closer that count as well."""
    in_content: bool = False
    """Whether the client gets the reasoning as a part of the content, between its tags."""
    answer_opener: str = ""
    """Only in Harmony, where an answer has a header too."""

    def start(self, prompt: str, continued: str = "") -> "ReasoningStart | None":
        """None if the output is all answer. `continued` is the message that the prompt ends in."""
        ending, continued = prompt.rstrip(), continued.strip()
        opener = self.opener.strip()
        if continued and self.answer_opener:
            return None
        if continued:
            before = ending.removesuffix(continued).rstrip()
            opened = continued.startswith(opener) or before.endswith(opener)
            return (
                ReasoningStart(self, is_open=True)
                if opened and self.closer not in continued
                else None
            )
        if self.answer_opener:
            return ReasoningStart(self, is_open=False)
        if ending.endswith(self.closer):
            return None
        return ReasoningStart(self, is_open=self.implied or ending.endswith(opener))


_THINK = ReasoningFormat("<think>", "</think>")
_IMPLIED = replace(_THINK, implied=True)

# By vLLM's names. `auto` takes the first whose tags are in the template.
REASONING_FORMATS = {
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    # The prompt shows whether the template has opened or closed the reasoning.
    **dict.fromkeys(["qwen3", "deepseek_v3", "deepseek_v4", "glm45", "glm47"], _THINK),
    **dict.fromkeys(["kimi_k2", "mimo", "nemotron_v3", "olmo3", "step3p5"], _THINK),
    **dict.fromkeys(["deepseek_r1", "minimax_m2"], _IMPLIED),
    "minimax_m2_append_think": replace(_IMPLIED, in_content=True),
    "granite": ReasoningFormat(
        "Here is my thought process:",
        "Here is my response:",
        alternative_tags=("Here's my thought process:", "Here's my response:"),
    ),
    "openai_gptoss": ReasoningFormat(
        harmony.ANALYSIS, "<|end|>" + harmony.NEXT_MESSAGE, answer_opener=harmony.FINAL
    ),
}


@dataclass(frozen=True)
class ReasoningStart:
    """The reasoning state in which an output starts."""

    form: ReasoningFormat
    is_open: bool
    """If not, the output has reasoning only if it begins with the opener."""
    forces_calls: bool = False
    """If so, the request's grammar has the answer's header in it."""

    @property
    def tags(self) -> tuple[str, ...]:
        return harmony.TAGS if self.form.answer_opener else (self.form.opener, self.form.closer)

    def splitter(self, calls: CallFormat | None) -> "ReasoningSplitter | harmony.HarmonySplitter":
        if self.form.answer_opener:
            return harmony.HarmonySplitter(has_tools=calls is not None)
        return ReasoningSplitter(self, calls)


class ReasoningSplitter:
    """The result does not depend on how the text is cut into pieces."""

    def __init__(self, thinking: ReasoningStart, calls: CallFormat | None = None) -> None:
        form, self._calls = thinking.form, calls
        self._openers = (form.opener, *(form.alternative_tags or ())[:1])
        closers = (form.closer, *(form.alternative_tags or ())[1:])
        self._start: str | None = ""
        self.is_reasoning = thinking.is_open
        self._close = StopStrings(closers, include_in_output=False)
        self._call = StopStrings(
            [calls.trigger] if calls and calls.trigger else [], include_in_output=False
        )
        self._from_call: list[str] = []
        """The text from a tool call's tag on: reasoning if the closer follows, else the answer."""
        self._in_gap = False

    @property
    def is_answering(self) -> bool:
        return self._start is None and not self.is_reasoning

    def push(self, piece: str) -> tuple[str, str]:
        """The new reasoning text, and the new answer text."""
        if self._start is not None:
            piece = self._start = self._start + piece
            bare = piece.lstrip()
            if opener := next((tag for tag in self._openers if bare.startswith(tag)), None):
                self.is_reasoning, piece = True, bare.removeprefix(opener)
            elif any(tag.startswith(bare) for tag in self._openers):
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
        """What was held back. A call in reasoning that was truncated may be only a draft."""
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
