"""Each family's calls: read from its template's text, forced by a grammar, and rendered back."""

import json
import logging
import random
import re

import jsonschema
import numpy as np
import pytest

from engine import ConfigError
from engine.text.calls.formats import FORMATS
from engine.text.chat import render_chat
from engine.text.parsers import choose_parsers
from engine.text.reasoning import REASONING_FORMATS

from support.call_templates import FAMILIES
from support.random_calls import (
    NAMES,
    QUESTION,
    Reader,
    answered,
    as_values,
    random_calls,
    random_tools,
    turn_of,
)
from support.scripted import Forbidden, _advance

THOUGHT = "I need a tool."


class Served:
    """A family's model, with the parsers that a server would have for it."""

    def __init__(self, name, folder, special=True):
        self.name, self.family = name, FAMILIES[name]
        self.model = self.family.model(folder, special)
        self.tokenizer = self.model.tokenizer
        self.parsers = choose_parsers(self.tokenizer, self.family.parser, self.family.reasoning)
        self.flags = dict(zip(("calls", "reasoning"), self.parsers, strict=True))

    def sample(self, seed, **fields):
        rng = random.Random(f"{self.name} {seed}")
        tools = random_tools(rng)
        calls = random_calls(rng, tools, 1 if self.family.one_call else 3)
        fields |= {"reasoning": THOUGHT} if self.family.reasoning and seed % 2 else {}
        return tools, calls, turn_of(self.tokenizer, tools, answered(calls, **fields))

    def message(self, script, **fields):
        (choice,), _ = self.model.run(script, **self.flags, **fields)
        return choice["message"], choice["finish_reason"]

    def says(self, script, **fields):
        return self.model.says(script, **self.flags, **fields)


@pytest.fixture(scope="module")
def served_by_name(tmp_path_factory):
    return {name: Served(name, tmp_path_factory.mktemp("family")) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def served(request, served_by_name):
    return served_by_name[request.param]


def calls_of(message):
    return [(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]]


def tool(properties, **more):
    schema = {"type": "object", "properties": properties, **more}
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 26), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_calls_come_back_however_the_text_is_cut(served, seeds):
    for seed in seeds:
        has_prose = seed % 3 == 2 and served.name not in ("Pythonic", "Llama 3.1", "gpt-oss")
        prose = "Let me [see] a < b." if has_prose else ""
        tools, calls, turn = served.sample(seed, content=prose)
        reader = Reader(served.tokenizer, tools, *served.parsers)
        thought, content, found = reader.read_every_way(turn, random.Random(seed), seed % 10 == 5)
        assert (content, as_values(found)) == (prose, as_values(calls)), turn
        assert thought.strip() == (THOUGHT if THOUGHT in turn else "")


def test_a_turn_that_is_sent_back_renders_as_the_model_wrote_it(served):
    tools, calls, turn = served.sample(1)
    message, finish_reason = served.message(turn, tools=tools)
    assert (as_values(calls_of(message)), finish_reason) == (as_values(calls), "tool_calls")
    assert (THOUGHT in message.get("reasoning", "")) == bool(served.family.reasoning)
    ids = [call["id"] for call in message["tool_calls"]]
    results = [{"role": "tool", "content": "Done", "tool_call_id": i} for i in ids]
    again = turn_of(served.tokenizer, tools, [*QUESTION, message, *results])
    # Two of Mistral's templates show the server's ids, which the model could not know.
    for old, new in zip(_ids_in(turn), ids, strict=False):
        turn = turn.replace(old, new)
    assert again == turn


def _ids_in(turn):
    marked = turn.replace('"id": "', "[CALL_ID]").split("[CALL_ID]")
    return [rest[:9] for rest in marked[1:]]


def test_arguments_come_before_their_call_ends(served):
    tools = tool({"text": {"type": ["string", "null"]}, "list": {"type": "array"}})
    calls = [("f", {"list": ["x" * 60], "text": "y" * 60})]
    turn = turn_of(served.tokenizer, tools, answered(calls))
    reader = Reader(served.tokenizer, tools, *served.parsers)
    for letter in "xy":
        _, _, ((name, arguments),) = _so_far(reader, turn[: turn.index(letter * 60) + 50])
        assert name == "f" and arguments.endswith('"' + letter * 50)


def _so_far(reader, text):
    thought, content, pieces = next(reader.steps([text]))
    return thought, content, [(piece.name, piece.arguments) for piece in pieces]


def test_a_call_that_is_cut_short_does_not_finish_as_one(served):
    tools = tool({"text": {"type": "string"}})
    turn = turn_of(served.tokenizer, tools, answered([("f", {"text": "so far"})]))
    says = served.says(turn[: turn.index(" far")], tools=tools)
    assert says == ("", "", ['{"text": "so'], "length")


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"gpt-oss", "Pythonic", "Llama 3.1"}))
def test_a_continued_call_is_returned_whole(served_by_name, name):
    served = served_by_name[name]
    tools = tool({"text": {"type": "string"}})
    turn = turn_of(served.tokenizer, tools, answered([("f", {"text": "so far"})]))
    messages = [*QUESTION, {"role": "assistant", "content": turn[: turn.index(" far")]}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    says = served.says(turn[turn.index(" far") :], tools=tools, **fields)
    assert says == ("", "", ['{"text": "so far"}'], "tool_calls")


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt-oss"}))
def test_no_text_is_lost_where_nothing_is_a_call(served_by_name, family):
    served = served_by_name[family]
    rng = random.Random(0)
    tools, _, turn = served.sample(0)
    for name in NAMES:
        turn = turn.replace(name, "other")
    reader = Reader(served.tokenizer, tools, served.parsers[0], None)
    for _ in range(10):
        text = "".join(turn[rng.choice([0, rng.randrange(len(turn))]) :][:50] for _ in range(3))
        assert reader.read_every_way(text, rng, every_cut=False) == ("", text, [])


def test_a_damaged_call_reads_the_same_however_it_is_cut(served):
    rng = random.Random(0)
    tools, _, turn = served.sample(1)
    reader = Reader(served.tokenizer, tools, *served.parsers)
    for _ in range(5):
        at, other = rng.randrange(len(turn)), rng.randrange(len(turn))
        text = turn[:at] + turn[other : other + rng.randint(0, 20)] + turn[at + rng.randint(0, 9) :]
        reader.read_every_way(text, rng, every_cut=False)


@pytest.mark.parametrize("special", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_grammars_allow_what_the_template_writes(served, special, tmp_path):
    served = served if special else Served(served.name, tmp_path, special=False)
    for seed in range(2 if special else 8):
        tools, calls, turn = served.sample(seed)
        for call_id in _ids_in(turn) if served.name == "Mistral Nemo" else ():
            turn = turn.replace(f', "id": "{call_id}"', "")
        turn = turn.replace("\\ud83d\\ude00", "😀").replace("\\u00e9", "é")
        message, finish_reason = served.message(turn, tools=tools, tool_choice="required")
        assert (as_values(calls_of(message)), finish_reason) == (as_values(calls), "tool_calls")
        assert message["content"] is None
        json_mode = {"tools": tools, "response_format": {"type": "json_object"}}
        # A line break would decide against the JSON, so that grammar has none before a call.
        message, _ = served.message(re.sub(r"(^|</think>)\n+", r"\1", turn), **json_mode)
        assert as_values(calls_of(message)) == as_values(calls)


HARD = tool(
    {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "day": {"type": "string", "format": "date"},
        "unit": {"type": ["string", "null"], "enum": ["C", "", "null", None]},
        "few": {"type": "array", "items": {"enum": [1, "x"]}, "minItems": 1, "maxItems": 2},
        "tree": {"$ref": "#/$defs/tree"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "boolean"], "maxLength": 3},
    },
    required=["code", "unit", "few", "tree", "note", "either"],
    **{
        "$defs": {
            "tree": {
                "type": "object",
                "properties": {"left": {"$ref": "#/$defs/tree"}},
                "additionalProperties": False,
            }
        }
    },
    additionalProperties=False,
)


def random_forced_output(served, rng, **fields):
    """What a model says that picks any token that the grammar allows, and likes to close tags."""
    answer = served.model.start(**served.flags, **fields)
    ((choice,),), tokenizer = (request.choices for request in answer.requests), served.tokenizer
    form = FORMATS[served.parsers[0]]
    closers = ['"', *(tag.strip() for tag in form.tags if tag.startswith(("</", '<|"')))]
    wanted = []
    while not choice.whole().finish_reason:
        bits = np.unpackbits(choice.sequence.allowed.view(np.uint8), bitorder="little")
        allowed = [i for i in np.flatnonzero(bits) if i < tokenizer.backend.get_vocab_size()]
        if len(allowed) > 100 and not wanted and rng.random() < 0.3:
            thinking = served.family.reasoning and REASONING_FORMATS[served.family.reasoning]
            is_thinking = choice._text.is_reasoning
            wanted = tokenizer.encode(
                thinking.closer if is_thinking else rng.choice(closers), False
            )
        token = wanted.pop(0) if wanted and wanted[0] in allowed else None
        if token is None:
            token, wanted = int(rng.choice(allowed)), []
        _advance(choice, [token], 1)
    return answer.choice(answer.requests[0], choice.whole())


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 8), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_whatever_a_forced_call_says_fits_its_schema(served, seeds):
    named = {"type": "function", "function": {"name": "f"}}
    for seed in seeds:
        fields = {"tool_choice": named if seed % 2 else "required", "parallel_tool_calls": False}
        choice = random_forced_output(served, random.Random(seed), tools=HARD, **fields)
        assert choice["finish_reason"] == ("stop" if seed % 2 else "tool_calls"), choice
        ((name, arguments),) = calls_of(choice["message"])
        assert (name, choice["message"]["content"]) == ("f", None)
        jsonschema.validate(json.loads(arguments), HARD[0]["function"]["parameters"])


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"type": "integer"}},
        {"properties": {"a": {"type": "integer"}, "b": False}},
        {"anyOf": [{"properties": {"a": {"type": "integer"}}, "required": ["a"]}]},
        {"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}},
    ],
)
def test_a_schema_that_tags_cannot_hold_is_forced_as_json(served_by_name, schema):
    served = served_by_name["Qwen3.5"]
    tools = [{"function": {"name": "f", "parameters": schema}}]
    listed = '[{"name": "f", "arguments": {"a": 1}}]'
    assert served.says(listed, tools=tools, tool_choice="required")[2] == ['{"a": 1}']
    assert served.says('{"a": 1}', tools=tools, tool_choice=tools[0])[2] == ['{"a": 1}']
    with pytest.raises(Forbidden):
        served.says('{"a": "x"}', tools=tools, tool_choice=tools[0])


def test_auto_finds_the_familys_formats(served, caplog):
    with caplog.at_level(logging.INFO, "engine"):
        calls, reasoning = choose_parsers(served.tokenizer, "auto", served.parsers[1] and "auto")
    assert FORMATS[calls] == FORMATS[served.parsers[0]]
    assert REASONING_FORMATS.get(reasoning) == REASONING_FORMATS.get(served.parsers[1])
    assert f"--tool-call-parser {calls.removesuffix('_v11')}," in caplog.text


@pytest.mark.parametrize(
    ("template", "flags", "message"),
    [
        ("{{ messages[0].content }}", ("auto", None), "does not show them. Name its format"),
        ("{{ messages | tojson }}", ("auto", None), "no known format"),
        (None, ("auto", None), "no chat template"),
        ("{{ messages[0].content }}", (None, "auto"), "leave the flag out"),
        ("", ("openai", "qwen3"), "only as a pair"),
    ],
)
def test_auto_says_why_it_cannot_tell(tmp_path, template, flags, message):
    tokenizer = FAMILIES["Qwen3"].model(tmp_path).tokenizer
    tokenizer.pretrained.chat_template = template
    with pytest.raises(ConfigError, match=message):
        choose_parsers(tokenizer, *flags)


def test_only_gpt_oss_gets_parsers_with_no_flag(served):
    expected = ("openai", "openai_gptoss") if served.name == "gpt-oss" else (None, None)
    assert choose_parsers(served.tokenizer, None, None) == expected


def element(value, key="a"):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def qwen(elements):
    return f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 007\n", " 007\n"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "x</parameter> y\n</parameter>", "x</parameter> y\n</parameter>"),
        ({"type": "string"}, "<a>\n</function>\n</a>", "<a>\n</function>\n</a>"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, "[draft] hello", "[draft] hello"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, " 1e3 ", 1000.0),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'x': (None, 'it\\'s \\x41',)}", {"x": [None, "it's A"]}),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, '{"x": 1}', {"x": 1}),
        ({}, "1 apple", "1 apple"),
        ({"type": 7, "anyOf": 1, "enum": {}}, "1", 1),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(served_by_name, schema, text, value):
    reader = Reader(served_by_name["Qwen3.5"].tokenizer, tool({"a": schema}), "qwen3_xml", None)
    _, _, calls = reader.read_every_way(qwen(element(text)), random.Random(0))
    assert as_values(calls) == as_values([("f", {"a": value})])


@pytest.mark.parametrize(
    ("parser", "text", "content", "arguments"),
    [
        ("qwen3_xml", "So.\n\n" + qwen(element("x"))[12:] + " Done.", "So.\n\nDone.", {"a": "x"}),
        ("qwen3_xml", qwen("<parameter=a>\nx\n<parameter=b>\ny\n"), "", {"a": "x", "b": "y"}),
        ("qwen3_xml", "<tool_call><function=f></tool_call>", "", {}),
        ("mimo", qwen(element("x")), "", {"a": "\nx\n"}),
        ("seed_oss", qwen("").replace("tool_call", "seed:tool_call"), "", {}),
        ("mistral_v11", '[TOOL_CALLS]f{"a": "\\\\"}', "", {"a": "\\"}),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {}}] [1]', "[1]", {}),
        ("granite", '[{"name": "f", "arguments": {}}]', "", {}),
        ("phi4_mini_json", 'functools[{"name": "f", "arguments": {}}]', "", {}),
        ("pythonic", " [f(a='it's', b='''x\n'y''',)]", "", {"a": "it's", "b": "x\n'y"}),
        ("pythonic", r"[f(a='\U0001F600\d\ud83d\ude00')]", "", {"a": "😀\\d😀"}),
        ("pythonic", "Try [f(a=1)]", "Try [f(a=1)]", None),
        ("gemma4", "<|tool_call>call:f{a:None,b:north}<tool_call|>", "", {"a": None, "b": "north"}),
    ],
)
def test_what_models_write_besides(served_by_name, parser, text, content, arguments):
    reader = Reader(served_by_name["Qwen3"].tokenizer, tool({}), parser, None)
    _, shown, calls = reader.read_every_way(text, random.Random(0))
    expected = [] if arguments is None else [("f", arguments)]
    assert (shown, as_values(calls)) == (content, as_values(expected))


def test_deep_nesting_is_read_without_recursion(served_by_name):
    nested = "[" * 3000 + "]" * 3000
    reader = Reader(served_by_name["Qwen3"].tokenizer, tool({}), "pythonic", None)
    assert reader.read([f"[f(a={nested})]"])[2] == [("f", f'{{"a": {nested}}}')]


def test_a_call_ends_reasoning_that_is_never_closed(served_by_name):
    thought = "Use <tool_call> now."
    says = served_by_name["Qwen3.5"].says(f"<think>{thought}{qwen(element(1))}", tools=tool({}))
    assert says == (thought, "", ['{"a": 1}'], "tool_calls")


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{ANALYSIS}hm{NEXT}{FINAL}Yes", ("hm", "Yes", [])),
        (f"{FINAL} Yes", ("", " Yes", [])),
        ("Yes", ("", "Yes", [])),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|channel|>fin", ("a\nb", "", [])),
        (" to=functions.f<|channel|>commentary json<|message|>{}<|call|>", ("", "", ["{}"])),
        ("<|channel|>analysis to=functions.f <|constrain|>json<|message|>{}", ("", "", ["{}"])),
        ("<|channel|>analysis to=python code<|message|>1+1<|call|>", ("1+1", "", [])),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT}"
            "<|channel|>commentary to=functions.f<|message|>{}",
            ("", "Wait.", ["{}"]),
        ),
    ],
)
def test_harmonys_messages_go_where_their_headers_say(served_by_name, script, expected):
    assert served_by_name["gpt-oss"].says(script, tools=tool({}))[:3] == expected


@pytest.mark.parametrize(
    ("structure", "answer"),
    [({"choice": ["yes"]}, "yes"), ({"regex": "y+"}, "yy"), ({"json_object": True}, "{}")],
)
def test_a_grammar_holds_harmonys_final_message(served_by_name, structure, answer):
    says = served_by_name["gpt-oss"].says
    for script, thought in ((f"{ANALYSIS}hm{NEXT}{FINAL}", "hm"), (FINAL, "")):
        assert says(script + answer, structured_outputs=structure) == (thought, answer, [], "stop")
        with pytest.raises(Forbidden):
            says(script + "no", structured_outputs=structure)
    with pytest.raises(Forbidden):
        says(answer, structured_outputs=structure)


@pytest.mark.parametrize(
    ("parser", "script", "expected"),
    [
        ("granite", "Here's my thought process: hm Here is my response: Yes", (" hm ", " Yes")),
        ("granite", "Here is a cat.", ("", "Here is a cat.")),
        ("minimax_m2", "hm</think>Yes", ("hm", "Yes")),
        ("minimax_m2_append_think", "hm\n</think>\n\nYes", ("", "<think>hm\n</think>\n\nYes")),
    ],
)
def test_other_reasoning(served_by_name, parser, script, expected):
    assert served_by_name["Qwen3"].model.says(script, reasoning=parser)[:2] == expected


def test_a_template_that_takes_one_call_gets_each_with_its_result(served_by_name):
    messages = answered([("f", {"a": 1}), ("f", {"a": 2})], content="Wait.", reasoning="hm")
    messages[2:] = messages[:1:-1]
    text = render_chat(served_by_name["gpt-oss"].tokenizer, messages, tools=tool({}))
    places = [text.index(part) for part in ("hm\nWait.", '"a": 1', "call_0", '"a": 2', "call_1")]
    assert places == sorted(places)


def test_kimis_ids_count_through_the_conversation(served_by_name):
    messages = answered([("f", {})]) * 2
    text = render_chat(served_by_name["Kimi-K2"].tokenizer, messages)
    assert [text.count(f"functions.f:{n}") for n in range(3)] == [2, 2, 0]
    assert messages[1]["tool_calls"][0]["id"] == "call_0"
