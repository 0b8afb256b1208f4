"""Incremental detokenization."""

from codecs import utf_8_decode

from tokenizers.decoders import ByteLevel

from engine.text.tokenizer import INCOMPLETE, Tokenizer

_CONTEXT_TOKENS = 6
# Only bytes that form no character keep a window from sliding for this long.
_MAX_WINDOW = 24


def detokenizer_for(
    tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool
) -> "ByteDetokenizer | Detokenizer":
    kind = ByteDetokenizer if isinstance(tokenizer.backend.decoder, ByteLevel) else Detokenizer
    return kind(tokenizer, prompt, skip_special_tokens)


class ByteDetokenizer:
    """For a byte-level vocabulary, whose tokens stand for the same bytes wherever they are."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden = tokenizer.special_ids if skip_special_tokens else ()
        self._pending = b""
        for token_id in prompt[-_CONTEXT_TOKENS:]:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        """The new text. A character whose bytes are still coming is held back."""
        if token_id in self._hidden:
            return ""
        raw = self._pending + self._token_bytes(token_id)
        text, used = utf_8_decode(raw, "replace", False)
        self._pending = raw[used:]
        return text


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text can depend on them."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._window = prompt[-_CONTEXT_TOKENS:]
        # Bytes cut off from the start of their character would garble those that follow them.
        while self._decode(self._window).startswith(INCOMPLETE):
            self._window = self._window[1:]
        self._settled = len(self._window)
        self._released = len(self._complete(self._decode(self._window)))

    def push(self, token_id: int) -> str:
        """The new text. A character whose bytes are still coming is held back."""
        if self._skip_special_tokens and token_id in self._tokenizer.special_ids:
            return ""
        self._window.append(token_id)
        text = self._decode(self._window)
        complete = self._complete(text)
        new = complete[self._released :]
        self._released += len(new)
        if new and complete == text:
            # Slide on, but never to tokens that would read as nothing and so give no context.
            recent = self._window[self._settled :]
            if (shown := self._decode(recent)) and not shown.startswith(INCOMPLETE):
                self._window, self._released = recent, len(shown)
            self._settled = len(self._window)
        elif not self._tokenizer.token_bytes(token_id):
            self._window.pop()  # It is beyond the tokenizer's vocabulary.
        # A character that is under way gets the three more bytes that it may need.
        too_long = len(self._window) > _MAX_WINDOW + (0 if complete == text else 3)
        return new + self._shorten(text) if too_long else new

    def _shorten(self, text: str) -> str:
        """Drop the window's older tokens. Returns what was held back of their text."""
        tail = self._window[-_CONTEXT_TOKENS - 3 :]
        # Not inside a character, which would garble the bytes that follow it.
        continues = [b"\x80" <= self._tokenizer.token_bytes(i) < b"\xc0" for i in tail[:3]]
        self._window = tail[[*continues, False].index(False) :]
        dropped = len(text) - len(self._decode(self._window))
        held = text[self._released : dropped]
        self._released, self._settled = max(0, self._released - dropped), len(self._window)
        return held

    def _complete(self, text: str) -> str:
        """The window's text without a last part of a character, which reads like a real U+FFFD."""
        sure = text.rstrip(INCOMPLETE)
        if sure == text:
            return text
        hidden = self._tokenizer.special_ids if self._skip_special_tokens else ()
        raw = b"".join(self._tokenizer.token_bytes(i) for i in self._window if i not in hidden)
        valid = raw.decode(errors="ignore")
        return text[: len(sure) + len(valid) - len(valid.rstrip(INCOMPLETE))]

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, self._skip_special_tokens)
