"""A tool call parser's output."""

from dataclasses import dataclass

MAX_CONTINUED_CHARACTERS = 32_768
"""How far back in a continued message a call may have begun."""


@dataclass
class CallPiece:
    index: int
    name: str | None
    """Given in a call's first piece."""
    arguments: str = ""


class Pieces:
    """Gathers content and calls in linear time, however small the parts."""

    def __init__(self) -> None:
        self.calls = 0
        self._content: list[str] = []
        self._calls: list[tuple[int, str | None, list[str]]] = []

    def add_content(self, text: str) -> None:
        self._content.append(text)

    def begin_call(self, name: str, arguments: str = "") -> None:
        self._calls.append((self.calls, name, [arguments]))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if not self._calls:
            self._calls.append((self.calls - 1, None, []))
        self._calls[-1][2].append(text)

    def take(self) -> tuple[str, list[CallPiece]]:
        """The new content, and the new pieces of calls."""
        content = "".join(self._content)
        calls = [CallPiece(index, name, "".join(parts)) for index, name, parts in self._calls]
        self._content, self._calls = [], []
        return content, calls
