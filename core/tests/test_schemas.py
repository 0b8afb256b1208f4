"""Schemas as pydantic and zod write them."""

import itertools
import json
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
from pydantic import TypeAdapter

from engine import RequestError

from support.models import byte_tokenizer
from support.scripted import Forbidden, Scripted

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
RECORD = {"type": "object", "additionalProperties": INTEGER}
A_OR_B = {"properties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False}
UNIQUE = TypeAdapter(set[int]).json_schema()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Scripted(byte_tokenizer(), tmp_path_factory.mktemp("bytes"))


def held_to(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


def check(model, good, bad, **fields):
    assert model.run(good, **fields)[0][0]["message"]["content"] == good
    with pytest.raises(Forbidden):
        model.run(bad, **fields)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TypeAdapter(Path).json_schema(), "a/b", 1),
        (TypeAdapter(bytes).json_schema(), "ab", 1),
        (TypeAdapter(dict[Literal["a", "b"], int]).json_schema(), {"b": 1}, {"c": 1}),
        (TypeAdapter(dict[Enum("Key", {"A": "a"}), int]).json_schema(), {"a": 1}, {"a": "x"}),
        ({**RECORD, "propertyNames": STRING}, {"a": 1}, {"a": "x"}),
        ({**RECORD, "propertyNames": {**STRING, "pattern": "^a+$"}}, {"aa": 1}, {"b": 1}),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        ({**STRING, "format": "date"}, "2020-01-01", "soon"),
        ({"properties": {"not": {"const": {"if": 1}}}}, {"not": {"if": 1}}, {"not": {}}),
        ({**STRING, "$defs": {"unused": UNIQUE}}, "a", 1),
        ({**A_OR_B, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
        ({**A_OR_B, "minProperties": 1}, {"b": 1}, {}),
    ],
)
def test_what_can_be_enforced_is(model, schema, good, bad):
    check(model, json.dumps(good), json.dumps(bad), **held_to(schema, strict=True))
    assert not model.start(**held_to(schema)).extras()


@pytest.mark.parametrize(
    ("schema", "where", "good", "bad"),
    [
        (UNIQUE, "#/uniqueItems", [1], ["a"]),
        ({**STRING, "format": "email", "pattern": r"^(?!\.).*$"}, "#/pattern", "a@b.co", "a"),
        ({"$ref": "#/$defs/a", "$defs": {"a": UNIQUE}}, "#/$defs/a/uniqueItems", [1], 1),
        ({**RECORD, "propertyNames": {"format": "uuid"}}, "#/propertyNames", {}, {"a": "x"}),
        ({"items": {"type": "number", "maximum": 1.7e308}}, "#/items/maximum", [1], ["a"]),
        (
            {"type": "object", "patternProperties": {"(?!a)": {}}, "additionalProperties": False},
            "#/patternProperties",
            {"b": 1},
            1,
        ),
    ],
)
def test_the_rest_is_named_and_refused_only_if_strict(model, schema, where, good, bad):
    check(model, json.dumps(good), json.dumps(bad), **held_to(schema))
    for fields in (held_to(schema), {"prompt": "x", "guided_json": json.dumps(schema)}):
        (warning,) = model.start(**fields).extras()["warnings"]
        assert warning.endswith(f": {where}.")
    with pytest.raises(RequestError, match="strict") as refusal:
        model.start(**held_to(schema, strict=True))
    assert where in str(refusal.value)


@pytest.mark.parametrize("tool_choice", ["required", {"function": {"name": "f"}}])
def test_the_same_holds_for_a_forced_call(model, tool_choice):
    function = {"name": "f", "parameters": {"properties": {"a": UNIQUE}}}
    answer = model.start(tools=[{"function": function}], tool_choice=tool_choice)
    assert "f#/properties/a/uniqueItems" in answer.extras()["warnings"][0]
    with pytest.raises(RequestError, match="strict"):
        model.start(tools=[{"function": {**function, "strict": True}}], tool_choice=tool_choice)


@pytest.mark.parametrize("strict", ["yes please", 2, {}, [True]])
def test_a_strict_that_is_no_boolean_is_ignored_as_in_release_1_0(model, strict):
    function = {"name": "f", "parameters": {"properties": {"a": UNIQUE}}, "strict": strict}
    forced = {"tools": [{"function": function}], "tool_choice": "required"}
    for fields in (forced, held_to(UNIQUE, strict=strict)):
        assert "uniqueItems" in model.start(**fields).extras()["warnings"][0]


def test_the_log_names_a_keyword_once_and_no_property(model, caplog):
    function = {"name": "f", "parameters": {"properties": {"private": {"contains": STRING}}}}
    for _ in range(2):
        model.start(tools=[{"function": function}], tool_choice="required")
    assert caplog.text.count("contains") == 1 and "private" not in caplog.text


def test_nested_records_do_not_multiply(model):
    schema, value = INTEGER, 1
    for _ in range(25):
        schema = {**RECORD, "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
        value = {"b": value}
    check(model, json.dumps(value), '{"c": 1}', **held_to(schema, strict=True))


def test_checking_a_schema_has_a_time_limit(model, monkeypatch):
    clock = SimpleNamespace(thread_time=itertools.count().__next__)
    monkeypatch.setattr("engine.text.schemas.time", clock)
    with pytest.raises(RequestError, match="over 2 s"):
        model.start(**held_to({"anyOf": [STRING] * 5}))


def test_a_choice_of_thousands(model):
    choices = ["", *(f"item {number}" for number in range(5000))]
    check(model, "item 1999", "item x", guided_choice=choices)
    check(model, "", "item", guided_choice=choices)


@pytest.mark.parametrize("count", [499, 2000])
def test_many_optional_properties(model, count, monkeypatch):
    # The largest is near the budget of CPU time, and this is no timed test.
    monkeypatch.setattr("engine.text.grammar._BURST_SECONDS", 60)
    schema = {"type": "object", "properties": {f"p{number}": INTEGER for number in range(count)}}
    text = '{"p0": 1, "p498": 2}'
    assert model.run(text, **held_to(schema))[0][0]["message"]["content"] == text


def test_too_many_are_refused_before_the_answer(model):
    with pytest.raises(RequestError, match="2,001 optional properties"):
        model.start(**held_to({"properties": dict.fromkeys(map(str, range(2001)), INTEGER)}))
