"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], include_in_output: bool) -> None:
        self._stops, self._include = stops, include_in_output
        self._held = ""
        self.matched: str | None = None
        self.after_match = ""

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now sure to be output. What may begin a stop string is held back."""
        if not self._stops:
            return piece
        text = self._held + piece
        # The one that ends first wins, so that the outcome does not depend on the pieces.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            end, start, self.matched = min(found)
            self._held, self.after_match = "", text[end:]
            return text[: end if self._include else start]
        safe = next((at for at in range(len(text)) if self._may_begin(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)
