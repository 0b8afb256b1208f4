"""Measure throughput and latency, of a model loaded here or of a running server."""

import argparse
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np

from engine.cli.bench_targets import Generate, in_process, over_http
from engine.cli.client import Client
from engine.cli.flags import add_engine_flags, engine_settings, refuse_lora_modules
from engine.runtime.start import start_engine

# Every vocabulary has these, and speed does not depend on which tokens a prompt has.
_TOKEN_IDS = range(10, 250)
_WARM_UP_TOKENS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("benchmark (greedy, with the end of sequence ignored)")
    group.add_argument(
        "--base-url", metavar="URL", help="a running server, as http://127.0.0.1:8000"
    )
    group.add_argument("--api-key", help="its key (default: VLLM_API_KEY)")
    for flag, default, minimum, help in (
        ("--num-prompts", 16, 1, "requests in all"),
        ("--max-concurrency", 64, 1, "requests at once"),
        ("--input-len", 128, 1, "random tokens in each prompt"),
        ("--prefix-len", 0, 0, "tokens of a shared prefix, before those"),
        ("--output-len", 64, 1, "tokens to generate for each"),
    ):
        group.add_argument(
            flag,
            type=_at_least(minimum),
            default=default,
            metavar="N",
            help=f"{help} (default: {default})",
        )
    group.add_argument("--json", action="store_true", help="print JSON, not a table")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.base_url:
        client = Client.from_flags(arguments.base_url, arguments)
        report = _measure(over_http(client, arguments.model or arguments.model_name), arguments)
    else:
        refuse_lora_modules(settings := engine_settings(arguments))
        engine = start_engine(settings)
        with closing(engine.loop):
            report = _measure(in_process(engine), arguments)
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _measure(generate: Generate, arguments: argparse.Namespace) -> dict[str, Any]:
    rng = random.Random()  # Not seeded: a second run must not hit the server's prefix cache.
    prefix = rng.choices(_TOKEN_IDS, k=arguments.prefix_len)
    prompts = [
        prefix + rng.choices(_TOKEN_IDS, k=arguments.input_len)
        for _ in range(arguments.num_prompts)
    ]
    warm_up_prompt = rng.choices(_TOKEN_IDS, k=arguments.input_len)
    list(generate(warm_up_prompt, min(_WARM_UP_TOKENS, arguments.output_len)))

    def timed(prompt: list[int]) -> list[float]:
        """When it was sent, and when each token came."""
        times = [time.perf_counter()]
        for count in generate(prompt, arguments.output_len):
            times += [time.perf_counter()] * count
        return times

    pool = ThreadPoolExecutor(arguments.max_concurrency)
    try:
        timelines = list(pool.map(timed, prompts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    seconds = max(times[-1] for times in timelines) - min(times[0] for times in timelines)
    output_tokens = sum(len(times) - 1 for times in timelines)
    return {
        "requests": len(prompts),
        "prompt_tokens": sum(map(len, prompts)),
        "output_tokens": output_tokens,
        "seconds": seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "time_to_first_token_ms": _percentiles([times[1] - times[0] for times in timelines]),
        "time_between_tokens_ms": _percentiles(
            [b - a for t in timelines for a, b in pairwise(t[1:])]
        ),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"median": float(median), "p99": float(p99)}


def _table(report: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "   ".join(f"{name} {shown(part)}" for name, part in value.items())
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    rows = ((name.replace("_", " "), value) for name, value in report.items() if value is not None)
    return "\n".join(f"{name:<26}{shown(value)}" for name, value in rows)


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"it must be at least {minimum}")
        return int(text)

    return integer
