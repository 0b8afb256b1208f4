"""The engine on random weights, beside transformers' batched `generate`."""

import torch
from measuring import Benchmark
from models import LLAMA_1B, LLAMA_8B, TOY, Sizes, Timer, engine
from transformers import AutoModelForCausalLM


def report_generation(benchmark: Benchmark) -> None:
    models, requests = ([TOY], 2) if benchmark.simulate else ([LLAMA_1B, LLAMA_8B], 64)
    print("\nOutput tokens a second:\n")
    print("| Model | Requests | engine | transformers | Ratio |\n|---|---|---|---|---|")
    for sizes in models:
        # One side at a time, so that each has all of the GPU's memory.
        with engine(benchmark, sizes) as timer:
            ours = timer.decoding(1), timer.output(requests)
        theirs = _transformers_rates(benchmark, sizes, requests)
        name = sizes.name
        for label, mine, other in zip(("1, decode only", requests), ours, theirs, strict=True):
            print(
                f"| {name} | {label} | {mine:.1f} | {other:.1f} | {mine / other:.2f} |", flush=True
            )
        if sizes is models[-1]:
            share = ours[0] * sizes.bytes_read / benchmark.bandwidth
            benchmark.target(f"Share of bandwidth, {name} decoding alone", share, 0.7)
        benchmark.target(
            f"Times transformers, {name} at {requests} requests", ours[1] / theirs[1], 3
        )


def _transformers_rates(benchmark: Benchmark, sizes: Sizes, requests: int) -> tuple[float, float]:
    with benchmark.device:
        model = AutoModelForCausalLM.from_config(sizes.config(), dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None

    def generate(prompts: torch.Tensor, tokens: int) -> int:
        ids = prompts.to(benchmark.device)
        mask = torch.ones_like(ids)
        out = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=tokens).cpu()
        return out.numel() - ids.numel()

    timer = Timer(benchmark, sizes, generate)
    timer.output(1)  # Its first call is slow, and a simulation has no run to warm up.
    return timer.decoding(1), timer.output(requests)
