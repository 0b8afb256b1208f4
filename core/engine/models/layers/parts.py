from typing import Any

from engine.models.layers.builder import Builder


def Parts(width: int, **fields: Any) -> Builder[Any]:
    return Builder(hidden_size=width, **fields)
