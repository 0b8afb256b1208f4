"""Random tools and calls, and the way from a template's text back to them."""

import itertools
import json

from engine.server.api.completions.bodies import ChatBody
from engine.server.api.completions.tools import ToolUse
from engine.text.chat import render_chat
from engine.text.reasoning import REASONING_FORMATS

QUESTION = [{"role": "user", "content": "Which?"}]
NAMES = ["get", "get_weather", "mcp.files-read"]
_WORDS = [*"ab \n\t\"'\\<>{}[](),:=é😀", "12", "true", "null", "</b>", "\\n", "a long run of words"]
_PLACE = {"type": "object", "properties": {"at": {"type": "string"}, "far": {"type": "boolean"}}}
_KINDS = [
    *[{"type": "string"}] * 3,
    *({"type": name} for name in ("integer", "number", "boolean")),
    {"enum": ["C", "F", "1"]},
    {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    {"type": "array", "items": {"type": "string"}},
    {"type": "array", "items": {"$ref": "#/$defs/place"}},
    {"$ref": "#/$defs/place"},
]


def random_tools(rng):
    tools = []
    for name in NAMES:
        keys = sorted(rng.sample(["a", "ab", "city", "name", "n_2"], rng.randint(0, 4)))
        properties = {key: {**rng.choice(_KINDS), "description": "It."} for key in keys}
        required = [key for key in keys if rng.random() < 0.6]
        schema = {"type": "object", "properties": properties, "required": required}
        schema |= {"additionalProperties": False, "$defs": {"place": _PLACE}}
        function = {"name": name, "description": "Does.", "parameters": schema}
        tools.append({"type": "function", "function": function})
    return tools


def random_calls(rng, tools, most, words=_WORDS):
    def value(schema):
        match schema:
            case {"$ref": _}:
                return value(_PLACE)
            case {"enum": values}:
                return rng.choice(values)
            case {"anyOf": choices}:
                return value(rng.choice(choices))
            case {"type": "array"}:
                return [value(schema["items"]) for _ in range(rng.randint(0, 2))]
            case {"type": "object", "properties": properties}:
                keys = [
                    k for k in properties if k in schema.get("required", ()) or rng.random() < 0.6
                ]
                return {key: value(properties[key]) for key in keys}
        return {
            "string": "".join(rng.choices(words, k=rng.randint(0, 6))),
            "integer": rng.randint(-99, 99),
            "number": rng.randint(-99, 99) / 4,
            "boolean": rng.random() < 0.5,
            "null": None,
        }[schema["type"]]

    functions = [tool["function"] for tool in rng.choices(tools, k=rng.randint(1, most))]
    return [(function["name"], value(function["parameters"])) for function in functions]


def answered(calls, **fields):
    """The conversation as a client sends it after the calls."""
    made = [
        {"id": f"call_{at}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "content": "Done", "tool_call_id": call["id"]} for call in made]
    return [*QUESTION, {"role": "assistant", "tool_calls": made, **fields}, *results]


def turn_of(tokenizer, tools, messages):
    """What the model would have written."""
    prompt = render_chat(tokenizer, QUESTION, tools=tools)
    text = render_chat(tokenizer, messages, tools=tools)
    assert text.startswith(prompt)
    return text.removeprefix(prompt).partition("</s>")[0]


class Reader:
    """The server's parsers, given text in place of tokens."""

    def __init__(self, tokenizer, tools, parser, reasoning, prompt=""):
        self._tools = ToolUse(ChatBody(messages=QUESTION, tools=tools), parser, False, tokenizer)
        self._thinking = reasoning and REASONING_FORMATS[reasoning].start(prompt)

    def steps(self, pieces):
        (parser,) = self._tools.parsers(1, "")
        splitter = self._thinking and self._thinking.splitter(self._tools.form)
        for piece in pieces:
            thought, answer = splitter.push(piece) if splitter else ("", piece)
            yield thought, *parser.push(answer, last=False)
        thought, answer = splitter.flush(cut_short=False) if splitter else ("", "")
        yield thought, *parser.push(answer, last=True)

    def read(self, pieces):
        """Reasoning, content, and each call's name and arguments."""
        thoughts, contents, found = zip(*self.steps(pieces), strict=True)
        calls = []
        for piece in itertools.chain(*found):
            calls += [(piece.name, [])] if piece.name else []
            assert piece.index == len(calls) - 1
            calls[-1][1].append(piece.arguments)
        return "".join(thoughts), "".join(contents), [(n, "".join(parts)) for n, parts in calls]

    def read_every_way(self, text, rng, every_cut=True):
        """Whole, a character at a time, cut at each place, and cut at several."""
        whole, places = self.read([text]), range(len(text) + 1)
        cuttings = [places, *(sorted(rng.choices(places, k=8)) for _ in range(3))]
        for cuts in cuttings + ([[at] for at in places] if every_cut else []):
            pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
            assert self.read(pieces) == whole, pieces
        return whole


def as_values(calls):
    """As canonical JSON, since Python takes true for 1."""
    values = [(n, json.loads(a) if isinstance(a, str) else a) for n, a in calls]
    return json.dumps(values, sort_keys=True, ensure_ascii=False)
