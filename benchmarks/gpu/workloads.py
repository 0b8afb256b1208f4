"""Experts, 4-bit weights, prefill and top-p sampling, on random weights."""

from typing import NamedTuple

from measuring import Benchmark
from models import LLAMA_8B, QWEN_30B_A3B, TOY, TOY_EXPERTS, Sizes, engine

# Llama 3's defaults. Random weights give flat distributions, and so the largest nuclei.
TOP_P = {"temperature": 0.6, "top_p": 0.9}
STEP_TOKENS = 8192


class Load(NamedTuple):
    requests: int
    prompts: int
    prompt_length: int


class Rates(NamedTuple):
    """Tokens a second."""

    alone: float
    together: float
    prefill: float


def report_experts(benchmark: Benchmark) -> None:
    sizes = TOY_EXPERTS if benchmark.simulate else QWEN_30B_A3B
    (rates,) = _report_rates(benchmark, sizes, None)
    share = rates.alone * sizes.bytes_read / benchmark.bandwidth
    benchmark.target(f"Share of bandwidth for the active weights, {sizes.name} alone", share, 0.5)


def report_quantized(benchmark: Benchmark) -> None:
    sizes = TOY if benchmark.simulate else LLAMA_8B
    plain, packed = _report_rates(benchmark, sizes, None, "int4")
    benchmark.target(f"Times bfloat16, 4-bit {sizes.name} alone", packed.alone / plain.alone, 2)


def report_prefill(benchmark: Benchmark) -> None:
    sizes, load = TOY if benchmark.simulate else LLAMA_8B, _load(benchmark)
    print(f"\nMeasured matmul throughput: {benchmark.matmul_flops / 1e12:.0f} TFLOP/s.\n")
    print(
        "| Model | Prompts | Prompt tokens a second | Share of matmul FLOP/s |\n|---|---|---|---|"
    )
    with engine(benchmark, sizes, max_num_batched_tokens=STEP_TOKENS) as timer:
        short = timer.length
        for count, length in (1, short), (load.requests, short), (load.prompts, load.prompt_length):
            rate = timer.prefill(count, length)
            share = rate * sizes.prefill_flops(length) / benchmark.matmul_flops
            print(f"| {sizes.name} | {count} x {length} | {rate:.0f} | {share:.2f} |", flush=True)
    benchmark.target(
        f"Share of matmul FLOP/s, {sizes.name} prefill of {count} x {length}", share, 0.5
    )


def report_sampling(benchmark: Benchmark) -> None:
    sizes, requests = TOY if benchmark.simulate else LLAMA_8B, _load(benchmark).requests
    with engine(benchmark, sizes) as timer:
        greedy, top_p = timer.decoding(requests), timer.decoding(requests, **TOP_P)
    print("\nDecoded tokens a second:\n\n| Model | Requests | Greedy | Top-p |\n|---|---|---|---|")
    print(f"| {sizes.name} | {requests} | {greedy:.1f} | {top_p:.1f} |")
    benchmark.target(f"Top-p as a share of greedy, at {requests} requests", top_p / greedy, 0.95)


def _load(benchmark: Benchmark) -> Load:
    return Load(2, 2, 8) if benchmark.simulate else Load(256, 16, 2048)


def _report_rates(benchmark: Benchmark, sizes: Sizes, *quantizations: str | None) -> list[Rates]:
    load, found = _load(benchmark), []
    matmul_flops = benchmark.matmul_flops  # Measured while the GPU's memory is free.
    print(
        f"\nTokens a second:\n\n| Model | Weights | Decoding alone | Decoding {load.requests} | "
        f"Prefill of {load.prompts} x {load.prompt_length} | Its share of matmul FLOP/s |\n"
        "|---|---|---|---|---|---|"
    )
    for quantization in quantizations:
        with engine(
            benchmark, sizes, quantization=quantization, max_num_batched_tokens=STEP_TOKENS
        ) as timer:
            prefill = timer.prefill(load.prompts, load.prompt_length)
            found.append(Rates(timer.decoding(1), timer.decoding(load.requests), prefill))
        share = prefill * sizes.prefill_flops(load.prompt_length) / matmul_flops
        cells = sizes.name, quantization or "bfloat16", *(f"{x:.1f}" for x in found[-1])
        print("|", " | ".join(cells), f"| {share:.2f} |", flush=True)
    return found
