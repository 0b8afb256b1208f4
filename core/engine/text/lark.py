"""Writes grammars in llguidance's Lark syntax."""

import json
import re
import time
from functools import lru_cache

from engine.text.tokenizer import Tokenizer

_ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    # DEL is the one control character that JSON leaves as it is, and llguidance refuses it.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Lark:
    """The methods give expressions, to be used in other rules."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[tuple[str, str], str] = {}
        self._lexemes: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = self.size = 0
        self._start = time.thread_time()

    @property
    def seconds(self) -> float:
        """The CPU time that has gone into this grammar."""
        return time.thread_time() - self._start

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._rules:
            self._rules[body, options] = self.reserve()
            self.define(self._rules[body, options] + options, body)
        return self._rules[body, options]

    def lexeme(self, body: str) -> str:
        if body not in self._lexemes:
            self._lexemes[body] = self.reserve().upper()
            self.define(self._lexemes[body], body)
        return self._lexemes[body]

    def reserve(self) -> str:
        """A name to `define` later, for a rule that refers to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self.size += len(body)

    def tag(self, text: str) -> str:
        """Its line breaks are optional. llguidance matches an added token only by its id."""
        parts = []
        for part, token_id in _parts(self._tokenizer, text):
            spelled = quoted(part) + ("?" if part == "\n" else "")
            parts.append(spelled if token_id is None else f"({spelled} | <[{token_id}]>)")
        return self.rule(" ".join(parts)) if parts else ""

    def text_until(self, tag: str) -> str:
        """Any text, up to and with the first such tag."""
        choices, before = [self.rule(f"{_ANY_TEXT} {quoted(tag)}", "[lazy]")], ""
        for part, token_id in _parts(self._tokenizer, tag):
            if token_id is not None:
                text = self.lexeme(f"{_ANY_TEXT} {quoted(before)}")
                choices.append(f"{text} <[{token_id}]> {self.tag(tag[len(before + part) :])}")
                break
            before += part
        return self.rule(" | ".join(choices))


@lru_cache(maxsize=256)  # Tags come from formats, never from a request.
def _parts(tokenizer: Tokenizer, tag: str) -> list[tuple[str, int | None]]:
    """Cut at line breaks and at added tokens, which come with their ids."""
    ids = {text: i for text, i in tokenizer.added_ids.items() if text.strip() and text in tag}
    cuts = "|".join(["\n", *map(re.escape, sorted(ids, key=len, reverse=True))])
    return [(part, ids.get(part)) for part in re.split(f"({cuts})", tag) if part]
