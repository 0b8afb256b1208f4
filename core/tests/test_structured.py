"""A random model still writes what the grammar asks for."""

import json
import re
from itertools import count
from types import SimpleNamespace

import pytest

from engine import RequestError, SamplingParams, StructuredOutputsParams

from support.models import EOS

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"$ref": "#/$defs/size"}},
    "required": ["ok", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["groß", "klein"]}},
}


def texts(llm, structure, **changes):
    wanted = StructuredOutputsParams(**structure)
    params = SamplingParams(n=6, seed=0, max_tokens=200, structured_outputs=wanted, **changes)
    # Beside a free request, whose steps would otherwise overlap.
    _, result = llm.generate(["free", "held"], [SamplingParams(max_tokens=30), params])
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    return [output.text for output in result.outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)])
def test_json_schema(tiny_llm, schema):
    for answer in map(json.loads, texts(tiny_llm, {"json": schema})):
        assert type(answer.pop("ok")) is bool
        assert answer in ({"size": "groß"}, {"size": "klein"})


def test_json_object(tiny_llm):
    closers = dict.fromkeys(tiny_llm.get_tokenizer().convert_tokens_to_ids(list('"}]')), 8)
    for text in texts(tiny_llm, {"json_object": True}, logit_bias=closers):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("structure", "pattern", "changes"),
    [
        ({"regex": r"[0-9]{3}-[a-c]+"}, r"[0-9]{3}-[a-c]+", {}),
        ({"regex": "[ab]+"}, "[ab]{5}", {"min_tokens": 5, "logit_bias": {EOS: 100}}),
        ({"choice": ["a|b", 'sa"y', "日本\n"]}, 'a\\|b|sa"y|日本\n', {"ignore_eos": True}),
        ({"choice": ["a\x7fb"]}, "a\x7fb", {}),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]", {"top_p": 0.5, "top_k": 100}),
    ],
)
def test_patterns(tiny_llm, structure, pattern, changes):
    assert all(re.fullmatch(pattern, text) for text in texts(tiny_llm, structure, **changes))


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"regex": "("}, "cannot be followed"),
        ({"json": {"type": "tensor"}}, "tensor"),
        ({"json": "{"}, "cannot be followed"),
        ({"json": {"$ref": "other.json"}}, "cannot be followed"),
        ({"grammar": "root ::= ((("}, "cannot be followed"),
        ({"choice": []}, "at least one string"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regex": "a" * 300_000}, "limit of 262,144"),
    ],
)
def test_a_bad_grammar_is_refused(tiny_llm, structure, message):
    with pytest.raises(RequestError, match=message):
        texts(tiny_llm, structure)


def test_a_grammar_that_would_hold_up_others_ends_only_its_request(tiny_llm, monkeypatch):
    # Each reading of the clock is a tenth of a second later.
    monkeypatch.setattr(
        "engine.text.grammar.time", SimpleNamespace(thread_time=count(0, 0.1).__next__)
    )
    with pytest.raises(RequestError, match="ms a token"):
        texts(tiny_llm, {"regex": "a{50}"})
    assert tiny_llm.generate("a", SamplingParams())[0].finished


def test_the_choices_of_a_request_share_one_time_budget(tiny_llm, monkeypatch):
    clock = SimpleNamespace(thread_time=count(0, 0.015).__next__)
    monkeypatch.setattr("engine.text.grammar.time", clock)
    wanted = {"max_tokens": 30, "structured_outputs": {"regex": "a{20}"}}
    assert tiny_llm.generate("a", SamplingParams(**wanted))[0].outputs[0].text == "a" * 20
    with pytest.raises(RequestError, match="for each of 16 choices"):
        tiny_llm.generate("a", SamplingParams(n=16, **wanted))
