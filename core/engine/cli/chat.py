"""Talk with a model in the terminal. Ctrl-D ends it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from engine._errors import RequestError
from engine._params import SamplingParams
from engine.cli.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_settings,
    sampling_keywords,
)
from engine.cli.printing import print_as_generated
from engine.runtime.start import start_engine
from engine.text.chat import render_chat
from engine.text.output import NEW_MESSAGE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", help="the conversation's first message")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    sampling = sampling_keywords(arguments)
    SamplingParams(**sampling)  # Refuses a wrong value before the model is loaded.
    engine = start_engine(engine_settings(arguments))
    intake, refused = engine.intake, False
    messages = (
        [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    )
    with closing(engine.loop):
        engine.prepare_for_chat()  # While the user types.
        params = intake.params(usual_max_tokens=None, **sampling)
        for line in _lines():
            question = {"role": "user", "content": line}
            try:
                text = render_chat(intake.tokenizer, [*messages, question])
                request = intake.request(text, params, add_special_tokens=False, form=NEW_MESSAGE)
            except RequestError as error:
                print(f"engine: error: {error}", file=sys.stderr)
                refused = True
                continue
            try:
                print_as_generated(engine.loop, request)
            except KeyboardInterrupt:  # Ends the answer, not the conversation.
                print()
            messages += [question, {"role": "assistant", "content": request.output.outputs[0].text}]
    return int(refused)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
