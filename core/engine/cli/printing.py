"""Shows an answer while it is generated."""

from engine.runtime.blocking import updates
from engine.runtime.loop import StepLoop
from engine.runtime.request import Request


def print_as_generated(loop: StepLoop, request: Request) -> None:
    for _, update in updates(loop, [request]):
        print(update.text, end="", flush=True)
    print()
