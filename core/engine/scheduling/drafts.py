"""N-gram speculative decoding (prompt lookup): drafts what followed the last few tokens before.

The model samples after each draft token as it would have anyway, with the same seed, and a draft is
accepted only if it equals that sample. So drafts change the number of steps, and never the output.
"""

from engine._speculation import SpeculativeConfig

_MAX_PAUSE_TOKENS = 32


class Drafter:
    """Drafts more while its drafts are accepted, and backs off exponentially while they are not."""

    def __init__(self, speculation: SpeculativeConfig) -> None:
        self._speculation = speculation
        # A character for each token, so that the search is `str.rfind`.
        self._text = ""
        self._length = speculation.num_speculative_tokens
        self._misses = self._resume_at = 0

    @property
    def seen(self) -> int:
        return len(self._text)

    def propose(self, new_tokens: list[int], limit: int) -> list[int]:
        """`new_tokens` are those of the sequence that follow the first `seen`."""
        self._text = text = self._text + "".join(map(chr, new_tokens))
        if len(text) < self._resume_at or limit <= 0:
            return []
        longest, shortest = self._speculation.prompt_lookup_max, self._speculation.prompt_lookup_min
        for size in range(longest, shortest - 1, -1):
            if (found := text.rfind(text[-size:], 0, -1)) >= 0:
                start, count = found + size, min(limit, self._length)
                # What runs into the end of the text goes on by repeating itself.
                return list(map(ord, (text[start : start + count] * count)[:count]))
        return []

    def record(self, proposed: int, accepted: int) -> None:
        # One miss, as at an edit, says little about the text after it.
        fewer = max(accepted + 1, self._length // 2)
        wanted = 2 * self._length if accepted == proposed else fewer
        self._length = min(wanted, self._speculation.num_speculative_tokens)
        self._misses = 0 if accepted else self._misses + 1
        pause = 2 ** (self._misses - 1) if self._misses else 0
        self._resume_at = len(self._text) + min(pause, _MAX_PAUSE_TOKENS)
