"""Text from tokens as they come."""

from engine.text.tokenizer import INCOMPLETE, Tokenizer

_CONTEXT_TOKENS = 6


class Detokenizer:
    """Decodes each token behind a few earlier ones, since its text can depend on them."""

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
        return new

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
