"""Complete a prompt, and print only the new text."""

import argparse
from contextlib import closing

from engine._params import SamplingParams
from engine.cli.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_settings,
    sampling_keywords,
)
from engine.cli.printing import print_as_generated
from engine.runtime.start import start_engine

_USUAL_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True, help="the text, used as it is, with no template")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    sampling = sampling_keywords(arguments)
    SamplingParams(**sampling)  # Refuses a wrong value before the model is loaded.
    engine = start_engine(engine_settings(arguments))
    with closing(engine.loop):
        params = engine.intake.params(usual_max_tokens=_USUAL_MAX_TOKENS, **sampling)
        print_as_generated(engine.loop, engine.intake.request(arguments.prompt, params))
    return 0
