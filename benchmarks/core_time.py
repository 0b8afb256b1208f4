"""Core's own time in a decoding step, around a worker that takes none.

It covers scheduling, packing, the hand-over to the worker's thread and back, and detokenizing.
Divide by `engine bench`'s time between tokens, at as many requests, for core's share of a step.
"""

import argparse
import time
from concurrent.futures import Future
from contextlib import closing
from statistics import median
from typing import Any

import numpy as np

from engine import LLM, SamplingParams
from engine.contract import Batch, CachePlan, Capabilities, Sampling, StepResult
from engine.runtime.clients.blocking import updates
from engine.runtime.executors.executor import Executor
from engine.runtime.executors.thread import RankThread
from engine.runtime.intake import Intake
from engine.runtime.loop import StepLoop
from engine.scheduling.budget import Limits
from engine.scheduling.cache import CacheManager
from engine.scheduling.scheduler import Scheduler

BLOCK_SIZE = 16
# Text mostly repeats a few thousand tokens.
USUAL_TOKENS = 1000, 5000
CASES: list[tuple[int, int, int, dict[str, Any]]] = [
    (1, 128, 4096, {}),
    (16, 128, 1024, {}),
    (16, 128, 1024, {"temperature": 1}),
    (16, 128, 2048, {"frequency_penalty": 1}),
    (64, 128, 256, {}),
    (64, 32768, 256, {}),
    (640, 128, 64, {}),
]


class RandomRank:
    def __init__(self, steps: int, requests: int) -> None:
        rng = np.random.default_rng(0)
        self._tokens = iter(rng.integers(*USUAL_TOKENS, (steps, requests), np.int32))
        self._finite = np.ones(requests, bool)
        self.times: list[float] = []

    def step(self, batch: Batch, sampling: Sampling) -> Future[StepResult]:
        self.times.append(time.perf_counter())
        future: Future[StepResult] = Future()
        future.set_result(StepResult(token_ids=next(self._tokens), finite=self._finite))
        return future

    def close(self) -> None:
        pass


def step_seconds(intake: Intake, count: int, context: int, steps: int, **given: Any) -> float:
    plan = CachePlan(num_blocks=count * ((context + steps) // BLOCK_SIZE + 2))
    scheduler = Scheduler(
        Limits(max_num_seqs=count, max_num_batched_tokens=1 << 30, max_logit_rows=count),
        Capabilities(dtypes=("float32",), block_size=BLOCK_SIZE),
        CacheManager(plan, BLOCK_SIZE, prefix_caching=True),
        vocab_size=USUAL_TOKENS[1],
    )
    intake.max_model_len = context + steps
    params = SamplingParams(**{"temperature": 0, **given}, max_tokens=steps, ignore_eos=True)
    prompts = np.random.default_rng(1).integers(*USUAL_TOKENS, (count, context)).tolist()
    requests, rank = (
        [intake.request(prompt, params) for prompt in prompts],
        RandomRank(steps, count),
    )
    with closing(StepLoop(scheduler, Executor([RankThread(rank)]))) as loop:
        for _ in updates(loop, requests, only_last=True):
            pass
    return median(np.diff(rank.times[steps // 2 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with LLM(parser.parse_args().model, platform="cpu") as llm:
        print("| Running requests | Prompt tokens | Sampling | µs a step | µs a request |")
        print("|---|---|---|---|---|")
        for count, context, steps, given in CASES:
            micros = 1e6 * step_seconds(llm._engine.intake, count, context, steps, **given)
            sampling = ", ".join(given) or "greedy"
            print(f"| {count} | {context} | {sampling} | {micros:.0f} | {micros / count:.1f} |")


if __name__ == "__main__":
    main()
