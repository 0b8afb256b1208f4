"""Carries updates from the step loop's thread to an event loop, for the server and `AsyncLLM`."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from engine.contract import EngineError
from engine.runtime.request import Delta, Request, Update
from engine.runtime.router import Loop

# The most updates handled in one go, so that a reader who is catching up holds up no other.
_BURST = 256


class UpdateStream:
    """The updates of one client's requests. Whoever submits must close it.

    The engine never waits for the reader: what is unread is at most the requests' own output.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._event_loop = loop, asyncio.get_running_loop()
        self._relay = _relay_to(self._event_loop)
        self._requests: Sequence[Request] = ()
        self._unread: deque[tuple[Request, Update]] = deque()
        self._reader: asyncio.Future[None] | None = None
        self._closed = False
        self.unfinished = 0
        """The choices whose last update is still to be read. 0 once this is closed."""

    def submit(
        self,
        requests: Sequence[Request],
        *,
        only_last: bool = False,
        observe: Callable[[Request, Delta], None] | None = None,
    ) -> None:
        """`observe` sees every update, on the step loop's thread."""
        unread, call_soon, wake = self._unread, self._relay.call_soon, self._wake

        def listener(request: Request, update: Update) -> None:
            if isinstance(update, Delta):
                if observe:
                    observe(request, update)
                if only_last and not update.finish_reason:
                    return
            unread.append((request, update))
            call_soon(wake)

        if not self._closed:
            self._loop.submit(requests, listener)
            self._requests = requests
            self.unfinished = sum(len(request.choices) for request in requests)

    async def read(self) -> list[tuple[Request, Delta]]:
        """Waits for updates. An error is raised once those before it have been read."""
        unread = self._unread
        if unread:
            await asyncio.sleep(0)
        elif self.unfinished:
            self._reader = self._event_loop.create_future()  # Cheaper than an `asyncio.Event`.
            await self._reader
        burst: list[tuple[Request, Delta]] = []
        while unread and self.unfinished and len(burst) < _BURST:
            request, update = unread.popleft()
            if isinstance(update, EngineError):
                if not burst:
                    raise update
                unread.appendleft((request, update))
                break
            self.unfinished -= update.finish_reason is not None
            burst.append((request, update))
        return burst

    def close(self) -> None:
        """Abort what has not finished, and wake the reader."""
        self._closed = True
        if self.unfinished:
            self.unfinished = 0
            self._loop.abort(self._requests)
            self._relay.call_soon(self._wake)

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


class _Relay:
    """Wakes the event loop once for all that a step yields, and not once for each request."""

    def __init__(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self._event_loop = event_loop
        self._due: deque[Callable[[], None]] = deque()
        self._waking = False

    def call_soon(self, callback: Callable[[], None]) -> None:
        """From any thread. Two that race wake the event loop twice, which does no harm."""
        self._due.append(callback)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # The event loop has ended, so nobody waits.
                self._event_loop.call_soon_threadsafe(self._call_all)

    def _call_all(self) -> None:
        self._waking = False  # First, so that one that is added from here on is not missed.
        while self._due:
            self._due.popleft()()


# One for each event loop, since a program may call `asyncio.run` many times.
_relay_to = lru_cache(maxsize=8)(_Relay)
