"""Runs requests for a caller that waits for them."""

from collections.abc import Generator, Sequence
from queue import SimpleQueue

from engine.contract import EngineError
from engine.runtime.request import Delta, Request, Update
from engine.runtime.router import Loop


def updates(
    loop: Loop, requests: Sequence[Request], *, only_last: bool = False
) -> Generator[tuple[Request, Delta]]:
    """Each update as it comes, or only each choice's last, which spares a wake-up every step.

    Leaving early, as by Ctrl-C, aborts what is still running.
    """
    queue: SimpleQueue[tuple[Request, Update]] = SimpleQueue()

    def listener(request: Request, update: Update) -> None:
        if not only_last or isinstance(update, EngineError) or update.finish_reason:
            queue.put((request, update))

    unfinished = sum(len(request.choices) for request in requests)
    loop.submit(requests, listener)
    try:
        while unfinished:
            request, update = queue.get()
            if isinstance(update, EngineError):
                raise update
            unfinished -= update.finish_reason is not None
            yield request, update
        for request in requests:
            request.unpack_logprobs()
    finally:
        if unfinished:
            loop.abort(requests)
