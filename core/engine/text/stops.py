"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence

# A lone surrogate, which no decoded text has.
_HIDDEN = "\ud800"


class StopStrings:
    def __init__(self, stops: Sequence[str], include_in_output: bool) -> None:
        self._stops, self._include = stops, include_in_output
        self._held = ""
        self._held_shown = ""
        """The same, with `_HIDDEN` for each character that is not to be output."""
        self.matched: str | None = None
        self.after_match = ""

    def push(self, piece: str, may_stop: bool = True, hidden: bool = False) -> str:
        """The text that is now sure to be output. What may begin a stop string is held back.

        A hidden piece, such as a special token, counts only if a stop string has all of it, and is
        output only as part of a stop string.
        """
        if hidden and not any(piece in stop for stop in self._stops):
            return ""
        if not self._stops:
            return piece
        text = self._held + piece
        shown = self._held_shown + (_HIDDEN * len(piece) if hidden else piece)
        # The one that ends first wins, so that the outcome does not depend on the pieces.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            end, start, self.matched = min(found)
            self._held, self._held_shown, self.after_match = "", "", text[end:]
            return shown[:start].replace(_HIDDEN, "") + (text[start:end] if self._include else "")
        safe = next((at for at in range(len(text)) if self._may_begin(text[at:])), len(text))
        self._held, self._held_shown = text[safe:], shown[safe:]
        return shown[:safe].replace(_HIDDEN, "")

    def flush(self) -> str:
        shown, self._held, self._held_shown = self._held_shown, "", ""
        return shown.replace(_HIDDEN, "")

    def _may_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)
