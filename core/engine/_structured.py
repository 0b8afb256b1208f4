"""Structured output: the JSON schema, regex, choices or grammar that an output must match."""

import json as jsonlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from engine._errors import RequestError

MAX_GRAMMAR_CHARACTERS = 256 * 1024


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of these."""

    json: Mapping[str, Any] | str | None = None
    """A JSON Schema."""
    json_object: bool | None = None
    """Any JSON object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's Lark syntax, or in GBNF."""

    def __post_init__(self) -> None:
        given = [
            item.name for item in fields(self) if getattr(self, item.name) not in (None, False)
        ]
        if len(given) != 1:
            raise RequestError(f"structured_outputs needs exactly one of: {', '.join(_KINDS)}.")
        value, (kind, description) = getattr(self, given[0]), _KINDS[given[0]]
        choices_are_text = given != ["choice"] or (
            isinstance(value, kind) and value and all(isinstance(c, str) for c in value)
        )
        if not isinstance(value, kind) or not choices_are_text:
            raise RequestError(f"structured_outputs.{given[0]} must be {description}.")
        try:
            text = value if isinstance(value, str) else jsonlib.dumps(value, ensure_ascii=False)
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"structured_outputs.{given[0]} is not valid: {error}") from error
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"The schema or grammar has {len(text):,} characters, more than the limit of "
                f"{MAX_GRAMMAR_CHARACTERS:,}. Make it smaller."
            )


def parse_structured_outputs(given: object) -> StructuredOutputsParams:
    """From the `structured_outputs` object of a JSON request."""
    if not isinstance(given, Mapping):
        raise RequestError(f"structured_outputs must have one of: {', '.join(_KINDS)}.")
    keywords = {name: value for name, value in given.items() if value not in (None, False)}
    if unknown := keywords.keys() - _KINDS.keys():
        raise RequestError(
            f"structured_outputs.{min(unknown)} is not implemented. "
            f"Use one of: {', '.join(_KINDS)}."
        )
    return StructuredOutputsParams(**keywords)


_KINDS: dict[str, tuple[Any, str]] = {
    "json": (dict | str, "a JSON Schema, as an object or as its text"),
    "json_object": (bool, "true"),
    "regex": (str, "a string"),
    "choice": (list | tuple, "a list of at least one string"),
    "grammar": (str, "a string"),
}
