"""Carries updates from the step loop's thread to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress


class Relay:
    """Wakes the event loop once for all that a step yields, and not once for each request."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._waking = False

    def set(self, event_loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # The event loop has ended, so nobody waits.
                event_loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._waking = False  # First, so that an event added from here on is not missed.
        while self._due:
            self._due.popleft().set()
