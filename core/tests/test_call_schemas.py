"""Tools' schemas that are large or odd: the work on them stays in proportion."""

import json

import pytest
from llguidance import LLMatcher

from engine.text.calls import grammars, parameters
from engine.text.calls.formats import FORMATS, JSON_LIST
from engine.text.calls.named_parser import NamedCallParser
from engine.text.calls.parameters import Parameters

XML = FORMATS["qwen3_coder"]


class Tokenizer:
    def __init__(self):
        self.added_ids = {}


def forced(form, properties):
    schema = {"type": "object", "properties": properties}
    return grammars.forced_calls_grammar(form, {"f": schema}, False, Tokenizer())


def parsed(schema, keys):
    elements = "".join(f"<parameter={key}>\n1\n</parameter>\n" for key in keys)
    text = f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>"
    _, (call,) = NamedCallParser(XML, {"f": Parameters(schema)}).push(text, last=True)
    return json.loads(call.arguments)


@pytest.fixture
def nodes_read(monkeypatch):
    nodes, read = [], parameters._types
    monkeypatch.setattr(parameters, "_types", lambda node: nodes.append(node) or read(node))
    return nodes


def test_an_enum_is_not_read_again_for_each_of_its_values(nodes_read):
    values = list(map(str, range(300)))
    assert Parameters({}).texts({"enum": values}) == values
    assert len(nodes_read) == 1


def test_the_branches_of_a_schema_are_not_read_again_for_each_key(nodes_read):
    branches = [{"additionalProperties": {"type": "string"}} for _ in range(50)]
    keys = [f"k{n}" for n in range(50)]
    assert parsed({"anyOf": branches}, keys) == dict.fromkeys(keys, "1")
    assert len(nodes_read) == len(branches)


def test_types_are_guessed_once_shared_definitions_have_taken_too_long(monkeypatch):
    monkeypatch.setattr(parameters, "_MAX_STEPS", 150)
    schema = {
        "properties": {key: {"$ref": "#/$defs/long"} for key in "abc"},
        "$defs": {"long": {"enum": list(map(str, range(100)))}},
    }
    assert parsed(schema, "abc") == {"a": "1", "b": "1", "c": 1}


def test_calls_are_forced_as_json_if_their_own_grammar_takes_too_long(monkeypatch):
    assert forced(XML, {"a": {"type": "string"}})[0] is XML
    monkeypatch.setattr(grammars, "_MAX_SECONDS", -1)
    assert forced(XML, {"a": {"type": "string"}})[0] is JSON_LIST


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_any_character_of_an_enum_stays_text_in_the_grammar(name):
    values = [f"a{chr(code)}" for code in [*range(256), 0x2028, 0x1F600]]
    form, grammar = forced(FORMATS[name], {"a": {"enum": values}})
    assert form is FORMATS[name]
    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(grammar)) == ""
