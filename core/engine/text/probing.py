"""Finds out how a chat template takes its history, by giving it samples."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from engine.text.calls.formats import FORMATS, CallFormat
from engine.text.history import HistoryStyle, Json

if TYPE_CHECKING:
    from engine.text.tokenizer import Tokenizer

NAME, VALUE, QUESTION, DESCRIPTION = "find", "sample-value", "sample-question", "sample-description"
ARGUMENTS = f'{{"key": "{VALUE}"}}'
_KEY = {"type": "string", "description": "A key."}
_SCHEMA = {"type": "object", "properties": {"key": _KEY}, "required": ["key"]}
TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": DESCRIPTION, "parameters": _SCHEMA},
}
_REASONING = "sample-thought"
# The families with a template that offers tools, and leaves it to the caller to write past calls.
_CALLS_AS_CONTENT = ("hermes", "granite", "lfm2")


def sample(*arguments: str, **fields: str) -> list[Json]:
    """A question, an answer with a call for each of `arguments`, and their results."""
    calls: list[Json] = [
        {"id": f"call_sample_{at}", "function": {"name": NAME, "arguments": given}}
        for at, given in enumerate(arguments)
    ]
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": calls, **fields},
        *({"role": "tool", "content": "1", "tool_call_id": c["id"], "name": NAME} for c in calls),
    ]


class TemplateProbe:
    def __init__(self, tokenizer: "Tokenizer", template: str | None) -> None:
        """Without a `template`, it is the tokenizer's."""
        self._tokenizer, self._template = tokenizer, template

    def style(self) -> HistoryStyle:
        style = self._with_reasoning(self._with_calls())
        bare = {"type": "function", "function": {"name": NAME}}
        question = sample()[:1]
        if self._render(style, question) and not self._render(style, question, bare):
            return replace(style, described_tools=True)
        return style

    def _with_calls(self) -> HistoryStyle:
        """The first style in which a call reaches the prompt."""
        for text_arguments, short_ids in itertools.product((False, True), repeat=2):
            style = HistoryStyle(text_arguments=text_arguments, short_ids=short_ids)
            text = self._render(style, sample(ARGUMENTS))
            # An object that is joined as text reads as Python, which is not what the model wrote.
            if VALUE in text and f"{{'key': '{VALUE}'}}" not in text:
                return replace(
                    style,
                    only_objects=VALUE not in self._render(style, sample(ARGUMENTS[:-2])),
                    numbered_ids=FORMATS["kimi_k2"].opener in text,
                    one_call=VALUE not in self._render(style, sample("{}", ARGUMENTS)),
                )
        form = self._content_call_format()
        return HistoryStyle(calls_as_content=form, only_objects=form is not None)

    def _content_call_format(self) -> CallFormat | None:
        if DESCRIPTION not in (text := self._render(HistoryStyle(), sample()[:1])):
            return None
        tags = {name: FORMATS[name].opener.removesuffix("[") for name in _CALLS_AS_CONTENT}
        in_prompt = [name for name, tag in tags.items() if tag in text]
        known = [n for n, tag in tags.items() if self._tokenizer.has_token(tag)]
        return next((FORMATS[name] for name in in_prompt + known), None)

    def _with_reasoning(self, plain: HistoryStyle) -> HistoryStyle:
        for place in ("reasoning", "thinking", "content"):
            style = replace(plain, reasoning_in=place)
            text = self._render(style, sample(ARGUMENTS, reasoning=_REASONING))
            before, found, after = text.partition(_REASONING)
            if found and not after.startswith(("'", '"')):  # As of a list that is merely printed.
                both = sample(ARGUMENTS, reasoning=_REASONING, content="Yes.")
                first, last = ("\n" if end == "\n" else "" for end in (before[-1:], after[:1]))
                return replace(
                    style,
                    reasoning_or_content=not self._render(style, both),
                    reasoning_padding=(first, last),
                )
        return plain

    def _render(
        self, style: HistoryStyle, messages: list[Json], tool: Mapping[str, Any] = TOOL
    ) -> str:
        """Empty if the template raises."""
        try:
            text: str = self._tokenizer.pretrained.apply_chat_template(
                style.messages(messages), tools=[tool], chat_template=self._template, tokenize=False
            )
        except Exception:  # A template is a program, and may raise anything.
            return ""
        return text
