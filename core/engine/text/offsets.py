"""Where each token begins in a completion's text."""

from engine.text.detokenizer import detokenizer_for
from engine.text.tokenizer import Tokenizer


class TextOffsets:
    """Takes the output's tokens, and before them the prompt's if its text is `echoed`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], echoed: str | None, skip_special_tokens: bool
    ) -> None:
        self._tokenizer, self._echoed = tokenizer, echoed or ""
        self._prompt_left = 0 if echoed is None else len(prompt)
        self._of_prompt = detokenizer_for(tokenizer, [], skip_special_tokens=False)
        self._of_output = detokenizer_for(tokenizer, prompt, skip_special_tokens)
        self._end = 0

    def push(self, token_id: int) -> int:
        """The character in which that token begins."""
        start = self._end
        if self._prompt_left:
            self._prompt_left -= 1
            end = start + self._echoed_length(token_id) if self._prompt_left else len(self._echoed)
            self._end = min(end, len(self._echoed))
            return start
        text, own = self._of_output.push(token_id), self._tokenizer.token_text(token_id)
        self._end += len(text)
        # Invalid bytes before it become text only now.
        return self._end - len(own) if text.endswith(own) else start

    def _echoed_length(self, token_id: int) -> int:
        text = self._of_prompt.push(token_id)
        if self._echoed.startswith(text, self._end):
            return len(text)
        # The tokenizer adds some of its own: a BOS, and with SentencePiece a space before a text.
        return 0 if token_id in self._tokenizer.special_ids else len(text.removeprefix(" "))
