"""Complete a prompt and print only the new text, or run a file of prompts."""

import argparse
import sys
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, TextIO

from engine._errors import ConfigError
from engine._params import SamplingParams
from engine._settings import Settings
from engine.cli.batch import BatchRun, read_lines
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
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="the text, used as it is, with no template")
    source.add_argument("--input", type=Path, metavar="FILE", help="prompts, as JSON Lines")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="where the results of --input go (default: stdout)",
    )
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    settings, sampling = engine_settings(arguments), sampling_keywords(arguments)
    SamplingParams(**sampling)  # Refuses a wrong value before the model is loaded.
    sampling["usual_max_tokens"] = _USUAL_MAX_TOKENS
    if arguments.input:
        return _run_file(settings, sampling, arguments.input, arguments.output)
    if arguments.output:
        raise ConfigError("--output goes with --input. For one --prompt, redirect stdout.")
    engine = start_engine(settings)
    with closing(engine.loop):
        request = engine.intake.request(arguments.prompt, engine.intake.params(**sampling))
        print_as_generated(engine.loop, request)
    return 0


def _run_file(
    settings: Settings, sampling: dict[str, Any], source: Path, target: Path | None
) -> int:
    lines = read_lines(source)
    if target and target.exists() and target.samefile(source):
        raise ConfigError("--output would overwrite --input. Name another file.")
    # Tried now, but emptied only once the model has started.
    with _opened(target, "a"):
        engine = start_engine(settings)
    with closing(engine.loop), _opened(target, "w") as out:
        batch = BatchRun(engine, sampling, out)
        batch.run(lines)
    return int(batch.failures > 0)


def _opened(path: Path | None, mode: Any) -> AbstractContextManager[TextIO | Any]:
    try:
        return path.open(mode, encoding="utf-8") if path else nullcontext(sys.stdout)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Check --output.") from error
