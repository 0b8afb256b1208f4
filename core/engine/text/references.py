"""A JSON Schema's `$ref`s."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote


def resolve(root: Any, reference: str) -> Any:
    """None unless it points into this schema. llguidance then follows or refuses it."""
    document, *steps = unquote(reference).split("/")
    with suppress(LookupError, TypeError, ValueError):
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
        return root if document == "#" else None
    return None
