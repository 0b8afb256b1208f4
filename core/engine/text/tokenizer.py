"""The model's tokenizer, safe to call from any thread."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from engine._errors import ModelError, RequestError


class Tokenizer:
    def __init__(self, name: str, trust_remote_code: bool = False, **options: Any) -> None:
        """The options are those of `AutoTokenizer.from_pretrained`."""
        from transformers import AutoTokenizer  # It loads torch.

        remedy = "Name another with --tokenizer, or send token ids with --skip-tokenizer-init."
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, **options
            )
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # A damaged file surfaces as any type of error.
            detail = " ".join(str(error).split())[:200]
            raise ModelError(f"Cannot load the tokenizer of {name}: {detail} {remedy}") from error
        # Given no files, transformers makes up a tokenizer that knows only its special tokens.
        if self._backend.get_vocab_size() <= len(self.pretrained.all_special_ids):
            raise ModelError(f"{name} has no tokenizer files. {remedy}")
        self._backend.no_truncation()
        self._backend.no_padding()
        self.token_text = lru_cache(maxsize=1 << 16)(self._token_text)
        self._anchor = self.encode("a", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text is not valid Unicode at character {error.start}. Send it as UTF-8."
            ) from error
        # The batch call releases the GIL, so a long prompt does not hold up the step loop.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def _token_text(self, token_id: int) -> str:
        """A token as it reads inside a text: decoded alone, it may lose its leading space."""
        before = self.decode(self._anchor, skip_special_tokens=False)
        return self.decode([*self._anchor, token_id], skip_special_tokens=False)[len(before) :]
