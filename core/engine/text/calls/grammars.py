"""Lark grammars that constrain a model to tool calls in a format."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from engine._structured import MAX_GRAMMAR_CHARACTERS
from engine.text.calls.formats import (
    JSON_LIST,
    CallFormat,
    Elements,
    JsonCalls,
    Literals,
    NamedCalls,
)
from engine.text.calls.parameters import Parameters, Schema
from engine.text.lark import Lark, quoted
from engine.text.references import resolve
from engine.text.schemas import JSON_STYLE
from engine.text.tokenizer import Tokenizer

# An object's schema with none of these is no more than its properties.
_OBJECT_RULES = {
    *("$ref", "allOf", "anyOf", "oneOf", "enum", "const"),
    *("patternProperties", "minProperties", "maxProperties"),
}
_ANNOTATIONS = {"title", "description", "default", "examples"}
_DEFINITIONS = ("$defs", "definitions")
_KEY = r"/[\w.-]+/"
_MAX_SECONDS = 1


class _UnsupportedSchemaError(Exception):
    """The format has no grammar that says what the schema does."""


def arguments_schema(parameters: Schema | None) -> dict[str, Any]:
    no_arguments = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(parameters or no_arguments)}


def forced_calls_grammar(
    form: CallFormat, schemas: Mapping[str, Schema], parallel: bool, tokenizer: Tokenizer
) -> tuple[CallFormat, str]:
    """Calls that fit their schemas, and their format: `JSON_LIST` if `form` cannot be used."""
    try:
        # Templates separate the calls from the reasoning by line breaks.
        grammar = _CallsGrammar(form, tokenizer).grammar(
            schemas, parallel, "" if form is JSON_LIST else "\n\n"
        )
        if len(grammar) <= MAX_GRAMMAR_CHARACTERS:
            return form, grammar
    except (_UnsupportedSchemaError, RecursionError):
        pass
    return JSON_LIST, _CallsGrammar(JSON_LIST, tokenizer).grammar(schemas, parallel)


def any_arguments_grammar(
    form: CallFormat, names: Collection[str], parallel: bool, tokenizer: Tokenizer
) -> str:
    """Calls with any arguments."""
    return _CallsGrammar(form, tokenizer).grammar(dict.fromkeys(names), parallel)


class _CallsGrammar:
    def __init__(self, form: CallFormat, tokenizer: Tokenizer) -> None:
        self._form, self._lark = form, Lark(tokenizer)

    def grammar(self, schemas: Mapping[str, Schema | None], parallel: bool, gap: str = "") -> str:
        form, lark = self._form, self._lark
        if all(schema is None for schema in schemas.values()):
            # As one lexeme, since the parser would hold an item for each alternative of a rule.
            call = self._call(lark.lexeme(" | ".join(map(self._name, schemas))), None)
        else:
            call = " | ".join(self._call(self._name(name), s) for name, s in schemas.items())
        call, opener, closer = lark.rule(call), lark.tag(form.opener), lark.tag(form.closer)
        joiner: str | None
        if isinstance(form, NamedCalls):
            joiner = None if form.joiner is None else lark.tag(form.joiner)
            tags_per_call = form.tags_per_call
        elif form.listed:
            opener, joiner, closer = f'{opener} "["', '", "', f'"]" {closer}'
            tags_per_call = False
        else:
            opener = f'({opener} "\\n"?){"?" if form.untagged else ""}'
            closer = f'"\\n"? {closer}' if closer else ""
            joiner = "(" + (" | ".join(f'{quoted(j)} " "?' for j in form.joiners) or '"\\n"?') + ")"
            tags_per_call = True
        if tags_per_call:
            call, opener, closer = lark.rule(f"{opener} {call} {closer}"), "", ""
        more = f"({joiner} {call})*" if parallel and joiner is not None else ""
        return lark.grammar(f"{lark.tag(gap)} {opener} {call} {more} {closer}")

    def _name(self, name: str) -> str:
        if isinstance(form := self._form, JsonCalls):
            return quoted(f'{{"name": "{name}", "{form.arguments_key}": ')
        return quoted(f"functions.{name}:" if form.numbered else name)

    def _call(self, name: str, schema: Schema | None) -> str:
        form, tag = self._form, self._lark.tag
        if isinstance(form, JsonCalls):
            return f'{name} {_json(schema or {"type": "object"})} "}}"'
        name += " /[0-9]{1,4}/" if form.numbered else ""
        name += f" ({tag(form.before_id)} /[a-zA-Z0-9]{{9}}/)?" if form.before_id else ""
        match form.arguments:
            case Elements() as elements:
                arguments = _ElementsGrammar(self._lark, schema, elements).rule()
            case Literals() as literals:
                arguments = _LiteralsGrammar(self._lark, schema, literals).rule()
            case _:
                arguments = _json(schema or {"type": "object"})
        before, after = tag(form.before_name), tag(form.after_name)
        return f"{before} {name} {after} {arguments} {tag(form.after_call)}"


class _ArgumentsGrammar:
    """A value that the format's own syntax cannot constrain to its schema is written as JSON."""

    def __init__(self, lark: Lark, schema: Schema | None) -> None:
        self._lark, self._is_free = lark, schema is None
        self._parameters = Parameters(schema or {})

    def _members(self, schema: Schema, members: Mapping[str, str], comma: str) -> str:
        """In that order. Those that the schema does not require may be left out."""
        required, rule = set(schema.get("required", ())), self._lark.rule
        from_here = after_one = '""'
        for key in reversed(list(members)):
            member, is_optional = rule(members[key]), key not in required
            from_here = rule(f"{member} {after_one}" + (f" | {from_here}" if is_optional else ""))
            after_one = rule(f"({comma} {member}){'?' if is_optional else ''} {after_one}")
        return from_here

    def _json(self, schema: object) -> str:
        """As a document of its own, with the definitions that it refers to."""
        document: dict[str, Any]
        document = dict(schema) if isinstance(schema, Mapping) else {"allOf": [schema]}
        if document.keys() & set(_DEFINITIONS):
            raise _UnsupportedSchemaError
        unvisited = [json.dumps(schema)]
        while unvisited:
            for reference in re.findall(r'"\$ref": "([^"]*)"', unvisited.pop()):
                found = re.fullmatch(r"#/(\$defs|definitions)/([\w.-]+)", reference, re.ASCII)
                if not found or (target := resolve(self._parameters.root, reference)) is None:
                    raise _UnsupportedSchemaError
                if found[2] not in (definitions := document.setdefault(found[1], {})):
                    definitions[found[2]] = target
                    unvisited.append(json.dumps(target))
        return self._lark.rule(_json(document))

    def _texts(self, schema: object) -> list[str | None] | bool:
        # Shared definitions are read and copied for each use.
        if self._lark.size > MAX_GRAMMAR_CHARACTERS or self._lark.seconds > _MAX_SECONDS:
            raise _UnsupportedSchemaError
        return self._parameters.texts(schema)


class _ElementsGrammar(_ArgumentsGrammar):
    def __init__(self, lark: Lark, schema: Schema | None, form: Elements) -> None:
        super().__init__(lark, schema)
        self._form = form

    def rule(self) -> str:
        form, tag, root = self._form, self._lark.tag, self._parameters.root
        if self._is_free:
            marks = " | ".join(map(tag, filter(None, (form.after_key, form.after_json_key))))
            return f"({tag(form.before_key)} {_KEY} ({marks}) {self._any_text()})*"
        if (properties := _properties(root, r"[^<>\"\s]+")) is None:
            raise _UnsupportedSchemaError
        members = {
            key: f"{tag(form.before_key)} {quoted(key)} ({self._value(schema)})"
            for key, schema in properties.items()
        }
        return self._members(root, members, "")

    def _value(self, schema: object) -> str:
        """From the end of its key on."""
        form, tag, texts = self._form, self._lark.tag, self._texts(schema)
        padding = quoted(form.padding) if form.padding else ""
        as_text, as_json = tag(form.after_key), tag(form.after_json_key or form.after_key)
        closer = f"{padding} {tag(form.after_value)}"
        if not texts:
            return f"{as_json} {padding} {self._json(schema)} {closer}"
        null = f' | {as_json} {padding} "null" {closer}'
        if texts is True:  # Unless the format marks JSON, null is among its texts.
            is_nullable = form.after_json_key and "null" in self._parameters.types_of(schema)
            return f"{as_text} {self._any_text()}{null if is_nullable else ''}"
        listed = self._lark.lexeme(" | ".join(quoted(text) for text in texts if text is not None))
        return f"{as_text} {padding} {listed} {closer}{null if None in texts else ''}"

    def _any_text(self) -> str:
        closer, line_break, _ = self._form.after_value.partition("\n")
        return f"{self._lark.text_until(closer)} {self._lark.tag(line_break)}"


class _LiteralsGrammar(_ArgumentsGrammar):
    def __init__(self, lark: Lark, schema: Schema | None, form: Literals) -> None:
        super().__init__(lark, schema)
        self._form, self._comma = form, quoted(form.comma)
        self._references: dict[str, str] = {}

    def rule(self) -> str:
        opener, closer = map(quoted, self._form.brackets)
        members = self._any_members() if self._is_free else self._object(self._parameters.root)
        if members is None:
            raise _UnsupportedSchemaError
        return f"{opener} {members} {closer}"

    def _any_members(self) -> str:
        form, value = self._form, self._lark.reserve()
        members = self._comma_separated(f"{_KEY} {quoted(form.after_key)} {value}")
        nested = f'"{{" {members} "}}" | "[" {self._comma_separated(value)} "]"'
        scalar = _json({"type": ["number", "boolean", "null"]})
        own = f"{self._any_string()} | {nested} | {scalar}" if form.quote else _json({})
        self._lark.define(value, own if form.quote else f'{own} | "True" | "False" | "None"')
        return members

    def _object(self, schema: Schema) -> str | None:
        if (properties := _properties(schema, r"[\w$@.-]+")) is None:
            return None
        keys = sorted(properties, key=str.lower) if self._form.sorted_keys else properties
        members = {
            key: f"{quoted(key + self._form.after_key)} ({self._value(properties[key])})"
            for key in keys
        }
        return self._members(schema, members, self._comma)

    def _value(self, schema: Any) -> str:
        texts = self._texts(schema)
        rules = (
            {k: schema[k] for k in schema.keys() - _ANNOTATIONS} if isinstance(schema, dict) else {}
        )
        match rules, bool(self._form.quote):
            case {"anyOf": [_, *_] as choices}, _ if len(rules) == 1:
                return " | ".join(map(self._value, choices))
            case {"type": "boolean"}, False if len(rules) == 1:
                return '"True" | "False"'
            case {"type": "null"}, False if len(rules) == 1:
                return '"None"'
            case _, True if texts is True:
                is_nullable = "null" in self._parameters.types_of(schema)
                return self._any_string() + (' | "null"' if is_nullable else "")
            case _, True if isinstance(texts, list):
                quote = self._lark.tag(self._form.quote)
                listed = self._lark.lexeme(" | ".join(quoted(t) for t in texts if t is not None))
                return f"{quote} {listed} {quote}" + (' | "null"' if None in texts else "")
            case {"$ref": str(reference)}, True if len(rules) == 1:
                return self._reference(reference)
            case {"type": "array", "items": dict(items)}, True if len(rules) == 2:
                return f'"[" {self._comma_separated(self._lark.rule(self._value(items)))} "]"'
            case {"type": "object", "properties": _}, True if members := self._object(rules):
                return f'"{{" {members} "}}"'
        return self._json(schema)

    def _reference(self, reference: str) -> str:
        if reference not in self._references:
            if (target := resolve(self._parameters.root, reference)) is None:
                raise _UnsupportedSchemaError
            self._references[reference] = self._lark.reserve()
            self._lark.define(self._references[reference], self._value(target))
        return self._references[reference]

    def _any_string(self) -> str:
        return f"{self._lark.tag(self._form.quote)} {self._lark.text_until(self._form.quote)}"

    def _comma_separated(self, item: str) -> str:
        return f"({item} ({self._comma} {item})*)?"


def _properties(schema: Schema, key_pattern: str) -> Schema | None:
    """None if the object needs more than those, or the format cannot spell their keys."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    others = schema.get("additionalProperties", "properties" not in schema)
    needs_others = others is not False and not (others is True and properties)
    if schema.keys() & _OBJECT_RULES or needs_others:
        return None
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return None
    if any(value in (False, {"allOf": [False]}) for value in properties.values()):
        return None  # A value that nothing fits has no grammar of its own.
    fits = schema.get("type") == "object" and all(re.fullmatch(key_pattern, k) for k in properties)
    is_known = all(isinstance(key, str) and key in properties for key in required)
    return properties if fits and is_known else None


def _json(schema: Schema) -> str:
    """Each schema is a document of its own, so that its `$ref`s hold."""
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_STYLE})}"
