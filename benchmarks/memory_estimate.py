"""What `engine doctor MODEL` says that a CPU platform takes, against its peak resident memory.

    python benchmarks/memory_estimate.py MODEL [--tokens 1024] [the flags of serve]

The context, a step and the KV cache each hold --tokens. A second start, in a process of its own,
reads a prompt that fills all three, and then scores one for the most rows of logits. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

from engine import LLM, SamplingParams
from engine.cli.flags import add_engine_flags, engine_settings


def peak_bytes(settings, tokens):
    with LLM(**settings) as llm:
        if tokens:
            fill = {"prompt_token_ids": list(range(1, tokens))}
            llm.generate(fill, SamplingParams(max_tokens=1), use_tqdm=False)
            scored = {"prompt_token_ids": list(range(2, min(tokens, 260)))}
            llm.generate(scored, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def in_own_process(*arguments):
    with get_context("spawn").Pool(1) as pool:
        return pool.apply(peak_bytes, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--tokens", type=int, default=1024)
    own, flags = parser.parse_known_args()
    flags += [f"--max-model-len={own.tokens}", f"--max-num-batched-tokens={own.tokens}"]
    doctor = [sys.executable, "-m", "engine", "doctor", "--json", *flags]
    estimate = json.loads(subprocess.run(doctor, capture_output=True).stdout)["model"]["estimate"]
    parts = [estimate[f"{part}_bytes"] for part in ("weight", "working", "request")]

    add_engine_flags(parser)
    settings = asdict(engine_settings(parser.parse_args(flags), kv_cache_memory_bytes=parts[-1]))
    in_own_process(settings, 0)  # It fills the cache folder.
    peak = in_own_process(settings, own.tokens)
    weights, working, cache = (round(part / 2**20) for part in parts)
    print(
        f"{estimate['platform']}: weights {weights} + steps and runtime {working} + cache {cache} "
        f"= {sum(parts) / 2**20:.0f} MiB; peak {peak / 2**20:.0f} MiB: {sum(parts) / peak - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
