"""gpt-oss's output: Harmony messages, each with a header for its channel and recipient."""

import re

from engine.text.calls.formats import HARMONY
from engine.text.scanner import Scan, Scanner

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT_MESSAGE = "<|start|>assistant"
_BODY, _HEADERS = "<|message|>", ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
TAGS = (*_HEADERS, "<|constrain|>", _BODY, *_ENDS)


class HarmonySplitter:
    """Works as `ReasoningSplitter` does. A call goes to the answer, with one spelling of header."""

    is_answering = False
    """Never final, since another message may follow."""

    def __init__(self, has_tools: bool) -> None:
        self.is_reasoning, self._has_tools = False, has_tools
        self._text = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._scan = self._messages()

    def push(self, piece: str, last: bool = False) -> tuple[str, str]:
        self._text.feed(piece, last)
        next(self._scan, None)
        new = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return new

    def flush(self, cut_short: bool) -> tuple[str, str]:
        return self.push("", last=True)

    def _messages(self) -> Scan[None]:
        text, has_reasoning, has_content = self._text, False, False
        while not text.at_end:
            if (yield from text.take(NEXT_MESSAGE)):
                self.is_reasoning = False  # A grammar constrains the header too.
            spaces = yield from text.spaces()
            header = ""
            if (yield from text.peek(*_HEADERS, "to=")):
                header, spaces = (yield from text.text_until(_BODY)), ""
                if not (yield from text.take(_BODY)):
                    return
            tool, self.is_reasoning = self._read(header)
            sink = self._reasoning if self.is_reasoning else self._answer
            if tool:
                sink.append(HARMONY.opener + tool + HARMONY.after_name)
            elif not text.at_end:
                is_later = has_reasoning if self.is_reasoning else has_content
                sink.append(("\n" if is_later else "") + spaces)
                has_reasoning |= self.is_reasoning
                has_content |= not self.is_reasoning
            yield from text.until((*_ENDS, *_HEADERS), sink.append)
            yield from text.take(*_ENDS)
            yield from text.peek(NEXT_MESSAGE)  # Waits, to see whether the output has ended.

    def _read(self, header: str) -> tuple[str, bool]:
        """The tool that the message calls, and whether it is reasoning."""
        is_analysis = "<|channel|>analysis" in header
        if not (found := re.search(r"to=(functions\.)?([^\s<]+)", header)):
            return "", is_analysis
        # Without the namespace, on that channel, it is a built-in tool. Nobody here runs those.
        is_call = self._has_tools and (found[1] or not is_analysis)
        return (found[2], False) if is_call else ("", True)
