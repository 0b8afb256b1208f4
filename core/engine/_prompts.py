"""Prompts as Python programs give them. The dicts are shaped like vLLM's."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

Prompt = str | Mapping[str, Any]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text that the ids stand for. It is not read."""
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""
