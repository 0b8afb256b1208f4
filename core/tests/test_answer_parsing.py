"""Reasoning and tool calls come out the same however the text is cut."""

import random

import pytest

from engine.text.calls.formats import FORMATS, JSON_LIST
from engine.text.calls.json_parser import JsonCallParser
from engine.text.reasoning import REASONING_FORMATS, ReasoningSplitter

ARGUMENTS = r'{"city": "a \"}\" </tool_call>", "days": [1, {}]}'
CALL = '{"name": "weather", "arguments": ' + ARGUMENTS + "}"
WEATHER = ("weather", ARGUMENTS)


def cuttings(text):
    yield [text]
    yield list(text)
    rng = random.Random(0)
    for _ in range(20):
        cuts = sorted(rng.choices(range(len(text) + 1), k=6))
        yield [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{CALL}\n</tool_call>", "", [WEATHER]),
        ("hermes", f"Let me see.\n<tool_call>{CALL}</tool_call>\n", "Let me see.", [WEATHER]),
        ("hermes", f"<tool_call>{CALL}</tool_call>\n" * 2 + "Done", "Done", [WEATHER] * 2),
        (
            "hermes",
            '<tool_call>{"arguments": {"a": 1}, "name": "weather"}',
            "",
            [("weather", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "weather"}</tool_call>', "", [("weather", "{}")]),
        ("hermes", f"<tool_call>{CALL[:42]}", "", [("weather", ARGUMENTS[:9])]),
        ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>" * 2 + "Done", "Done", [WEATHER] * 2),
        ("hermes", '<tool_call>{"name": "weather", "arguments": null}', "", [("weather", "{}")]),
        ("llama3_json", '{"name": "resnet", "parameters": {"depth": 50}}', None, []),
        ("hermes", "<tool_call>{not json}</tool_call>", None, []),
        ("hermes", f"1 << 2, <tool> and {CALL} <tool_ca", None, []),
        ("llama3_json", CALL.replace("arguments", "parameters"), "", [WEATHER]),
        ("llama3_json", f"<|python_tag|>{CALL}; {CALL}", "", [WEATHER] * 2),
        ("llama3_json", '{"name": "Bob", "age": 3}', None, []),
        ("llama3_json", f"You could write {CALL}; or not. ", None, []),
        ("listed", f"[{CALL}, {CALL}]", "", [WEATHER] * 2),
    ],
)
def test_tool_calls(form, text, content, calls):
    for pieces in cuttings(text):
        parser, shown, found = JsonCallParser(FORMATS.get(form, JSON_LIST), ["weather"]), "", []
        for count, piece in enumerate(pieces, start=1):
            new, parts = parser.push(piece, last=count == len(pieces))
            shown += new
            for part in parts:
                found += [(part.name, "")] if part.name else []
                found[part.index] = found[part.index][0], found[part.index][1] + part.arguments
        assert (shown, found) == (text if content is None else content, calls)


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "expected"),
    [
        ("qwen3", "Q", "<think>a < b</think>\n\nYes\n", ("a < b", "Yes\n")),
        ("qwen3", "Q", " <thin air, </think>", ("", " <thin air, </think>")),
        ("qwen3", "Q", "<think>cut short </thi", ("cut short </thi", "")),
        ("qwen3", "Q<think>\n", "hm</think>Yes", ("hm", "Yes")),
        ("deepseek_r1", "Q", "hm</think>Yes", ("hm", "Yes")),
        ("deepseek_r1", "Q", "<think>hm</think>Yes", ("hm", "Yes")),
        ("deepseek_r1", "Q", "<thi", ("<thi", "")),
    ],
)
def test_reasoning(parser, prompt, text, expected):
    for pieces in cuttings(text):
        splitter = ReasoningSplitter(REASONING_FORMATS[parser].start(prompt))
        parts = [*map(splitter.push, pieces), splitter.flush(cut_short=False)]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
