"""Prompts as Python programs give them. The dicts are shaped like vLLM's."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, NotRequired, TypedDict

from engine._errors import RequestError

Prompt = str | Mapping[str, Any]
_KEYS = frozenset({"prompt", "prompt_token_ids", "cache_salt"})


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    """`{"image": ...}` with one image or a list, for each of which the prompt has a placeholder."""
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text that the ids stand for. It is not read."""
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share cached prefixes."""


def content_and_salt(
    prompt: Prompt, also: Set[str] = frozenset()
) -> tuple[str | Iterable[int], str | None]:
    """The prompt's text or token ids, and its cache salt. `also` names more keys to allow."""
    match prompt:
        case str(text):
            return text, None
        case {"mm_processor_kwargs": options} if options:
            raise RequestError(
                "mm_processor_kwargs is not implemented for a single prompt. Give it to LLM."
            )
        case {"prompt_token_ids": Iterable() as content} | {"prompt": str(content)}:
            if unknown := prompt.keys() - _KEYS - also - {"mm_processor_kwargs"}:
                raise RequestError(
                    'A prompt must be text, or {"prompt_token_ids": [...]}. '
                    f"The key {min(map(str, unknown))!r} is not taken here: leave it out."
                )
            if not isinstance(salt := prompt.get("cache_salt"), str | None):
                raise RequestError(f"cache_salt must be a string, not {type(salt).__name__}.")
            return content, salt
    raise RequestError('A prompt must be text, or {"prompt_token_ids": [...]}.')
