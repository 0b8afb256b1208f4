"""Output tokens a second, prefill included, beside transformers' `generate` at float32.

The two take turns on the same prompts, and only ratios within one run mean anything.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM
from workloads import WORKLOADS

from engine import LLM, SamplingParams

Generate = Callable[[list[list[int]], int], int]


def rate(generate: Generate, prompts: list[list[int]], output_tokens: int) -> float:
    start = time.perf_counter()
    generated = generate(prompts, output_tokens)
    assert generated == len(prompts) * output_tokens
    return generated / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--platform", default="openvino")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    llm = LLM(arguments.model, platform=arguments.platform, dtype=arguments.dtype)

    def ours(prompts: list[list[int]], tokens: int) -> int:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    def theirs(prompts: list[list[int]], tokens: int) -> int:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        out = peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return out.numel() - ids.numel()

    print("| Workload | engine | transformers | Ratio (least to most) |\n|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        for generate in (ours, theirs):
            generate(workload.prompts(-1, peer.config.vocab_size), 4)
        turns = []
        for seed in range(arguments.rounds):
            prompts = workload.prompts(seed, peer.config.vocab_size)
            turns.append([rate(side, prompts, workload.output_tokens) for side in (ours, theirs)])
        ratios = [mine / other for mine, other in turns]
        mine, other = (statistics.median(side) for side in zip(*turns, strict=True))
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {mine:.1f} | {other:.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
