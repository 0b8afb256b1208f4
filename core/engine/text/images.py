"""The images among a message's parts, in the spellings of OpenAI, Anthropic and vLLM."""

import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from engine._errors import RequestError
from engine.text.tokenizer import Tokenizer

_MARK = uuid.uuid4().hex  # Nobody can type it.
_SHAPES = {
    "image_url": '"image_url": {"url": URL}',
    "input_image": '"image_url": URL',
    "image": '"source": {"type": "base64", "data": DATA}',
    "image_pil": '"image_pil": IMAGE',
}


@dataclass(frozen=True)
class Placeholder:
    text: str
    """What stands for an image in a prompt."""
    tokens: tuple[str, ...]
    """Those that must stay text wherever else a conversation spells them."""

    def escaped(self, tokenizer: Tokenizer, value: Any) -> Any:
        """A copy of any JSON value, in which no text stands for an image."""
        if isinstance(value, str):
            for token in self.tokens:
                value = tokenizer.escape_token(value, token)
        elif isinstance(value, Mapping):
            return dict(self.escaped(tokenizer, list(value.items())))
        elif isinstance(value, list | tuple):
            return [self.escaped(tokenizer, item) for item in value]
        return value

    def written(self, marked: str) -> str:
        """For the images that a template was not given as parts."""
        return marked.replace(_MARK, self.text)


def is_image(part: object) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return isinstance(kind, str) and kind in _SHAPES


def has_images(holder: object) -> bool:
    """Of a request's body in any of the APIs, or of a message or a part within one."""
    fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    lists = (fields.get(name) for name in ("messages", "input", "content", "output"))
    return is_image(fields) or any(
        has_images(item)
        for items in lists
        if isinstance(items, list)
        for item in items
        if not isinstance(item, int | float | str | None)
    )


def image_of(part: Mapping[str, object]) -> object:
    """Its URL, or a program's own object."""
    match part:
        case (
            {"image_url": {"url": str(url)} | str(url)}
            | {"source": {"type": "url", "url": str(url)}}
            | {"url": str(url)}
        ):
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"image_pil": image} | {"image": image} if not isinstance(
            image, Mapping | list | int | float | None
        ):
            return image
    kind = str(part["type"])
    raise RequestError(
        f"A part of type {kind} needs {_SHAPES[kind]}. This server stores no files to refer to."
    )


def with_marks(parts: Iterable[object], text_of: Callable[[list[object]], str]) -> str:
    """A message's text, with a mark for each image."""
    runs = ((of_images, list(run)) for of_images, run in groupby(parts, is_image))
    return "".join(_MARK * len(run) if of_images else text_of(run) for of_images, run in runs)


def as_parts(marked: str) -> list[dict[str, str]]:
    """As transformers' templates take them."""
    pieces = filter(None, re.split(f"({_MARK})", marked))
    return [{"type": "image"} if x == _MARK else {"type": "text", "text": x} for x in pieces]


def has_marks(text: str) -> bool:
    return _MARK in text
