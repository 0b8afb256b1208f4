"""Runs requests for a caller that waits for them."""

from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from engine._outputs import CompletionOutput
from engine.contract import EngineError
from engine.runtime.loop import StepLoop
from engine.runtime.request import Request, Update


def updates(
    loop: StepLoop, requests: Sequence[Request]
) -> Iterator[tuple[Request, CompletionOutput]]:
    """Each update as it comes. Leaving early, as by Ctrl-C, aborts what is still running."""
    queue: SimpleQueue[tuple[Request, Update]] = SimpleQueue()
    unfinished = sum(len(request.choices) for request in requests)
    loop.submit(requests, lambda request, update: queue.put((request, update)))
    try:
        while unfinished:
            request, update = queue.get()
            if isinstance(update, EngineError):
                raise update
            unfinished -= update.finish_reason is not None
            yield request, update
    finally:
        if unfinished:
            loop.abort(requests)
