"""Logprobs in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from engine._outputs import Logprob
from engine.runtime.logprobs import Packed, chosen_logprob, unpack
from engine.runtime.request import Delta, Request
from engine.server.transport.json_stream import lazy_array
from engine.text.offsets import TextOffsets
from engine.text.tokenizer import Tokenizer


def of_prompt(request: Request) -> Iterable[dict[int, Any] | None]:
    entries = (
        {i: vars(logprob) for i, logprob in unpack(packed, request.tokenizer).items()}
        for packed in request.prompt_logprobs
    )
    return lazy_array(chain([None], entries), len(request.prompt_logprobs))


def of_chat(tokenizer: Tokenizer, output: Delta, top: int) -> dict[str, Any] | None:
    if output.logprobs is None:
        return None

    def token(token_id: int, logprob: Logprob) -> dict[str, Any]:
        raw = list(tokenizer.token_bytes(token_id))
        return {"token": logprob.decoded_token, "logprob": logprob.logprob, "bytes": raw}

    def position(token_id: int, packed: Packed) -> dict[str, Any]:
        entry = unpack(packed, tokenizer)
        likeliest = sorted(entry.items(), key=lambda item: item[1].rank)[:top]
        others = [token(*item) for item in likeliest]
        return {**token(token_id, entry[token_id]), "top_logprobs": others}

    content = map(position, output.token_ids, output.logprobs)
    return {"content": lazy_array(content, len(output.token_ids))}


class CompletionTable:
    """One choice's logprobs, in as many parts as it is sent in."""

    def __init__(self, tokenizer: Tokenizer | None, offsets: TextOffsets | None) -> None:
        self._tokenizer, self._offsets = tokenizer, offsets

    def part(self, token_ids: list[int], logprobs: Sequence[Packed | None]) -> dict[str, Any]:
        """Write each part before asking for the next: the offsets advance as it is written."""
        columns: dict[str, Iterable[Any]] = {
            "tokens": map(self._label, token_ids),
            "token_logprobs": (packed and chosen_logprob(packed) for packed in logprobs),
            "top_logprobs": (packed and self._likeliest(packed) for packed in logprobs),
            "text_offset": map(self._next_offset, token_ids),
        }
        return {name: lazy_array(column, len(token_ids)) for name, column in columns.items()}

    def _label(self, token_id: int) -> str:
        return self._tokenizer.token_text(token_id) if self._tokenizer else f"token_id:{token_id}"

    def _likeliest(self, packed: Packed) -> dict[str, float]:
        # Of two tokens that read the same, the likelier is written last and stays.
        ordered = sorted(unpack(packed, None).items(), key=lambda item: item[1].logprob)
        return {self._label(token_id): other.logprob for token_id, other in ordered}

    def _next_offset(self, token_id: int) -> int:
        return self._offsets.push(token_id) if self._offsets else 0
