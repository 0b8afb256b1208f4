"""How models write tool calls, and the grammars that hold them to it."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from engine.text.schemas import JSON_STYLE
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. Formats differ in what surrounds it."""

    opener: str
    """The tag before a call."""
    closer: str = ""
    untagged: bool = False
    """Whether the opener may be left out."""
    joiners: tuple[str, ...] = ()
    """What may stand between calls, besides whitespace."""
    arguments_key: str = "arguments"

    @property
    def separators(self) -> tuple[str, ...]:
        """What may follow a call."""
        return (self.closer, *self.joiners) if self.closer else self.joiners

    def find(self, text: str) -> int:
        """Where the first call with a tag begins, or else the text's length."""
        found = re.search(re.escape(self.opener) + r"\s*\{", text)
        return found.start() if found else len(text)


FORMATS = {
    "hermes": CallFormat(opener="<tool_call>", closer="</tool_call>"),
    "llama3_json": CallFormat(
        opener="<|python_tag|>", untagged=True, joiners=(";", ","), arguments_key="parameters"
    ),
}
LISTED = CallFormat(opener="[", closer="]", untagged=True, joiners=(",",))
"""What `listed_calls_grammar` produces."""


def arguments_schema(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    no_arguments = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(parameters or no_arguments)}


def listed_calls_grammar(schemas: Mapping[str, Mapping[str, Any]], several: bool) -> str:
    """A JSON list of calls. Each schema is a document of its own, so that its `$ref`s hold."""
    calls = [f'{_header(LISTED, name)} {_json(schema)} "}}"' for name, schema in schemas.items()]
    more = '(", " call)*' if several else ""
    return f'start: "[" call {more} "]"\ncall: ' + "\n    | ".join(calls)


def own_calls_grammar(
    form: CallFormat, names: Collection[str], several: bool, tokenizer: Tokenizer
) -> str:
    """Calls as the model writes them by itself, with any object for their arguments."""

    def tag(text: str) -> str:
        # llguidance matches a special token only by its id.
        token_id = tokenizer.backend.token_to_id(text)
        return _literal(text) if token_id is None else f"({_literal(text)} | <[{token_id}]>)"

    opener = f'({tag(form.opener)} "\\n"?){"?" if form.untagged else ""}'
    closer = f'"\\n"? {tag(form.closer)}' if form.closer else ""
    joiners = " | ".join(f'{_literal(joiner)} " "?' for joiner in form.joiners) or '"\\n"?'
    more = f"(({joiners}) call)*" if several else ""
    headers = " | ".join(_header(form, name) for name in names)
    call = f'{opener} HEADER {_json({"type": "object"})} "}}" {closer}'
    return f"start: call {more}\ncall: {call}\nHEADER: {headers}"


def _header(form: CallFormat, name: str) -> str:
    return _literal(f'{{"name": "{name}", "{form.arguments_key}": ')


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
