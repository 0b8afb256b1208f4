"""Core's own time in a decoding step: scheduling, packing, updating and detokenizing.

The worker is replaced by random tokens. Divide by `engine bench`'s time between tokens, at as many
requests, for core's share of a step.
"""

import argparse
import time
from statistics import median

import numpy as np

from engine import LLM, SamplingParams
from engine.contract import Capabilities, StepResult
from engine.scheduling.room import Limits
from engine.scheduling.scheduler import Scheduler

STEPS = 64


def step_seconds(llm: LLM, requests: int) -> float:
    rng, vocab_size = np.random.default_rng(0), len(llm.get_tokenizer())
    scheduler = Scheduler(
        Limits(max_num_seqs=requests, max_num_batched_tokens=1 << 20, max_logit_rows=requests),
        Capabilities(dtypes=("float32",), block_size=32),
        num_blocks=8 * requests,
        vocab_size=vocab_size,
        prefix_caching=True,
    )
    params, choices = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True), {}
    for prompt in rng.integers(vocab_size, size=(requests, 128)).tolist():
        (choice,) = llm._engine.intake.request(prompt, params).choices
        choices[choice.sequence] = choice
        scheduler.add(choice.sequence)
    times = []
    for token_ids in rng.integers(vocab_size, size=(STEPS, requests), dtype=np.int32):
        result, start = StepResult(token_ids=token_ids), time.perf_counter()
        for progress in scheduler.update(scheduler.schedule(), result):
            choices[progress.sequence].advance(progress, result)
        times.append(time.perf_counter() - start)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with LLM(parser.parse_args().model, platform="cpu") as llm:
        print("| Running requests | ms a step | µs a request |\n|---|---|---|")
        for requests in (1, 64, 640):
            seconds = step_seconds(llm, requests)
            print(f"| {requests} | {seconds * 1e3:.2f} | {seconds * 1e6 / requests:.1f} |")


if __name__ == "__main__":
    main()
