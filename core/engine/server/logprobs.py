"""Logprobs in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from dataclasses import asdict
from typing import Any

from engine._outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from engine.text.tokenizer import Tokenizer


def _label(token_id: int, text: str | None) -> str:
    return f"token_id:{token_id}" if text is None else text


def of_prompt(result: RequestOutput) -> list[dict[int, Any] | None] | None:
    if result.prompt_logprobs is None:
        return None
    return [entry and {i: asdict(p) for i, p in entry.items()} for entry in result.prompt_logprobs]


def of_chat(tokenizer: Tokenizer, output: CompletionOutput, top: int) -> dict[str, Any] | None:
    if output.logprobs is None:
        return None

    def token(token_id: int, logprob: Logprob) -> dict[str, Any]:
        raw = list(tokenizer.token_bytes(token_id))
        name = _label(token_id, logprob.decoded_token)
        return {"token": name, "logprob": logprob.logprob, "bytes": raw}

    content = []
    for token_id, entry in zip(output.token_ids, output.logprobs, strict=True):
        likeliest = sorted(entry.items(), key=lambda item: item[1].rank)[:top]
        others = [token(*item) for item in likeliest]
        content.append({**token(token_id, entry[token_id]), "top_logprobs": others})
    return {"content": content}


class CompletionTable:
    """One choice's logprobs, in as many parts as it is sent in."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._offset = tokenizer, 0

    def align(self, first_id: int, text: str) -> None:
        """Count no characters for a first token that the text lacks, such as an added BOS."""
        if self._tokenizer is not None and first_id in self._tokenizer.special_ids:
            first = self._tokenizer.token_text(first_id)
            self._offset = 0 if text.startswith(first) else -len(first)

    def part(self, token_ids: list[int], logprobs: list[Logprobs | None]) -> dict[str, Any]:
        rows = [self._row(*pair) for pair in zip(token_ids, logprobs, strict=True)]
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _row(self, token_id: int, entry: Logprobs | None) -> tuple[Any, ...]:
        offset = max(0, self._offset)
        if self._tokenizer is not None:
            # Offsets count characters, and so the bytes that begin one.
            self._offset += sum(b & 0xC0 != 0x80 for b in self._tokenizer.token_bytes(token_id))
        if entry is None:
            text = self._tokenizer.token_text(token_id) if self._tokenizer else None
            return _label(token_id, text), None, None, offset
        # Of two tokens that read the same, the likelier is written last and stays.
        ordered = sorted(entry.items(), key=lambda item: item[1].logprob)
        top = {_label(i, other.decoded_token): other.logprob for i, other in ordered}
        chosen = entry[token_id]
        return _label(token_id, chosen.decoded_token), chosen.logprob, top, offset
