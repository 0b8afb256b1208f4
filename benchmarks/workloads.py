"""The workloads of the benchmarks. All are greedy and ignore the end of sequence."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: int
    output_tokens: int

    def prompts(self, seed: int, vocab_size: int) -> list[list[int]]:
        """Random tokens. Give each turn its own seed, so that no cache carries over."""
        rng = random.Random(f"{self}/{seed}")
        ordinary = range(1000, vocab_size - 1000)  # Special tokens sit at either end.
        return [rng.choices(ordinary, k=self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "single": Workload(requests=1, prompt_tokens=128, output_tokens=128),
    "batch": Workload(requests=16, prompt_tokens=128, output_tokens=64),
}
