"""New values of a `Literal` type, which are safe only if no earlier plugin can be handed them."""

import ast
import re
from typing import Any


def promises(annotation: str, docstring: str) -> dict[str, Any]:
    """What a docstring says of a type's values: the `Feature` of each, and whether more may come.

    A value is behind a feature if one sentence names both.
    """
    values, entry = _split(annotation)[1], dict[str, Any]()
    text = " ".join(docstring.split())
    for sentence in text.split(". "):
        if feature := re.search(r"`Feature\.(\w+)`", sentence):
            named = {value: feature[1] for value in values if f"`{value}`" in sentence}
            entry |= {"behind": entry.get("behind", {}) | named} if named else {}
    return entry | ({"open": True} if values and "may add values" in text else {})


def added_values(before: str, after: str) -> list[str]:
    """Empty unless the two types differ in nothing but new values."""
    (old_shape, old_values), (new_shape, new_values) = _split(before), _split(after)
    only_grew = old_shape == new_shape and set(old_values) <= set(new_values)
    return [value for value in new_values if value not in old_values] if only_grew else []


def _split(annotation: str) -> tuple[str, list[str]]:
    """The type with its first `Literal` emptied, and that one's values."""
    found = re.search(r"Literal(\[[^\]]*\])", annotation)
    if found is None:
        return annotation, []
    return annotation.replace(found[0], "Literal", 1), list(map(str, ast.literal_eval(found[1])))
