"""A chat response as a sequence of parts: the items of Responses, and the blocks of Messages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from engine.runtime.request import Delta, Request
from engine.server.api.completions.chat import ChatCompletion
from engine.server.transport.responding import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    kind: Kind
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_truncated: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class PartsWriter(ABC):
    """Reads the chat route's chunks, streamed or not, so that both give the same parts."""

    incremental = True

    def __init__(self, chat: ChatCompletion, stream: bool, warnings: list[str]) -> None:
        self.requests, self.stream, self._chat = chat.requests, stream, chat
        self._output = chat.requests[0].output
        warnings = warnings + chat.extras().get("warnings", [])
        self._extras = {"warnings": warnings} if warnings else {}
        self._parts: list[Part] = []
        self._generated = self._reasoning_tokens = 0
        self._last_chunk: Json = {}
        """The last chunk, with the reasons why the output ended."""

    def events(self, request: Request, update: Delta) -> Iterator[Json]:
        self._generated += len(update.token_ids)
        if update.reasoning:
            self._reasoning_tokens = self._generated
        for chunk in self._chat.chunks(request, update):
            yield from self._read(chunk["delta"])
            self._last_chunk = chunk
        if update.finish_reason and self._parts:
            self._parts[-1].is_truncated = self._last_chunk["finish_reason"] == "length"
            yield from self._part_ended(self._parts[-1])

    @abstractmethod
    def _part_began(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _part_grew(self, part: Part, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _part_ended(self, part: Part) -> Iterator[Json]: ...

    def _read(self, delta: Json) -> Iterator[Json]:
        calls = delta.get("tool_calls", [])
        # The rest of the open call comes first, since any other part ends it.
        while calls and "id" not in calls[0]:
            yield from self._grow(calls.pop(0)["function"]["arguments"])
        yield from self._write("reasoning", delta.get("reasoning"))
        yield from self._write("text", delta.get("content"))
        for call in calls:
            if "id" in call:
                yield from self._begin("call", call["function"]["name"], call["id"])
            yield from self._grow(call["function"]["arguments"])

    def _write(self, kind: Kind, piece: str | None) -> Iterator[Json]:
        if piece:
            if not self._parts or self._parts[-1].kind != kind:
                yield from self._begin(kind)
            yield from self._grow(piece)

    def _begin(self, kind: Kind, name: str = "", call_id: str = "") -> Iterator[Json]:
        if self._parts:
            yield from self._part_ended(self._parts[-1])
        self._parts.append(Part(kind, len(self._parts), name, call_id))
        yield from self._part_began(self._parts[-1])

    def _grow(self, piece: str) -> Iterator[Json]:
        if piece:
            self._parts[-1].pieces.append(piece)
            yield from self._part_grew(self._parts[-1], piece)
