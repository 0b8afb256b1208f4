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
        self._loop, self._relay = loop, _relay_to(asyncio.get_running_loop())
        self._requests: Sequence[Request] = ()
        self._unread: deque[tuple[Request, Update]] = deque()
        self._has_unread = asyncio.Event()
        self._closed = False
        self.unfinished = 0
        """The choices whose last update is still to be read. None is once this is closed."""

    def submit(
        self,
        requests: Sequence[Request],
        *,
        only_last: bool = False,
        observe: Callable[[Request, Delta], None] | None = None,
    ) -> None:
        """`observe` sees every update, on the step loop's thread."""
        unread, has_unread, wake = self._unread, self._has_unread, self._relay.set

        def listener(request: Request, update: Update) -> None:
            if isinstance(update, Delta):
                if observe:
                    observe(request, update)
                if only_last and not update.finish_reason:
                    return
            unread.append((request, update))
            wake(has_unread)

        if not self._closed:
            self._loop.submit(requests, listener)
            self._requests = requests
            self.unfinished = sum(len(request.choices) for request in requests)

    async def read(self) -> list[tuple[Request, Delta]]:
        """Waits for updates. An error is raised once those before it have been read."""
        unread = self._unread
        await (asyncio.sleep(0) if unread else self._has_unread.wait())
        self._has_unread.clear()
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
            self._relay.set(self._has_unread)


class _Relay:
    """Wakes the event loop once for all that a step yields, and not once for each request."""

    def __init__(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self._event_loop = event_loop
        self._due: deque[asyncio.Event] = deque()
        self._waking = False

    def set(self, event: asyncio.Event) -> None:
        """From any thread. Two that race wake the event loop twice, which does no harm."""
        self._due.append(event)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # The event loop has ended, so nobody waits.
                self._event_loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._waking = False  # First, so that an event added from here on is not missed.
        while self._due:
            self._due.popleft().set()


# One for each event loop, since a program may call `asyncio.run` many times.
_relay_to = lru_cache(maxsize=8)(_Relay)
