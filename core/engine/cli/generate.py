"""Complete a prompt and print only the new text, or run a file of prompts."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from engine._errors import ConfigError
from engine._params import SamplingParams
from engine._settings import Settings
from engine.cli.batch import BatchRun
from engine.cli.batch_files import back_up, open_lines, resume
from engine.cli.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_settings,
    refuse_lora_modules,
    sampling_keywords,
)
from engine.runtime.clients.blocking import updates
from engine.runtime.start import start_engine

_DEFAULT_MAX_TOKENS = 128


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
    parser.add_argument(
        "--resume", action="store_true", help="run only the lines that have no result in --output"
    )
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    settings, sampling = engine_settings(arguments), sampling_keywords(arguments)
    SamplingParams(**sampling)  # Refuses a wrong value before the model is loaded.
    sampling["usual_max_tokens"] = _DEFAULT_MAX_TOKENS
    if arguments.resume and not arguments.output:
        raise ConfigError("--resume needs --output. Name the results of the run to continue.")
    if arguments.input:
        return _run_file(settings, sampling, arguments.input, arguments.output, arguments.resume)
    if arguments.output:
        raise ConfigError("--output goes with --input. For one --prompt, redirect stdout.")
    refuse_lora_modules(settings)
    engine = start_engine(settings)
    with closing(engine.loop):
        request = engine.intake.request(arguments.prompt, engine.intake.params(**sampling))
        for _, update in updates(engine.loop, [request]):
            print(update.text, end="", flush=True)
        print()
    return 0


def _run_file(
    settings: Settings, sampling: dict[str, Any], source: Path, target: Path | None, resuming: bool
) -> int:
    with open_lines(source, "--input") as lines, ExitStack() as stack:
        if not (total := sum(1 for _ in lines)):
            raise ConfigError(f'{source} is empty. Write a line such as {{"prompt": "Hi"}} to it.')
        if target and target.exists() and target.samefile(source):
            raise ConfigError("--output would overwrite --input. Name another file.")
        with _writing(target):
            done = resume(target, lines) if target and resuming else set()
            if target:  # Fail early if it cannot be written. The backup waits for the model.
                stack.enter_context(target.open("a"))
        if len(done) == total:
            print(f"engine: {target} already has every result.", file=sys.stderr)
            return 0
        engine = start_engine(settings)
        stack.callback(engine.loop.close)
        engine.intake.check_generates()
        with _writing(target):
            if target and not resuming:
                back_up(target)
            out = stack.enter_context(target.open("a", encoding="utf-8")) if target else sys.stdout
        batch = BatchRun(engine, sampling, out)
        batch.run((line for line in lines if line[0] not in done), total, len(done))
    return int(batch.failures > 0)


@contextmanager
def _writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Check --output.") from error
