"""Experts, 4-bit weights, prefill and top-p sampling, on random weights."""

from typing import NamedTuple

from measuring import Bench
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


def report_experts(bench: Bench) -> None:
    sizes = TOY_EXPERTS if bench.simulate else QWEN_30B_A3B
    (rates,) = _report_rates(bench, sizes, None)
    share = rates.alone * sizes.bytes_read / bench.bandwidth
    bench.target(f"Share of bandwidth for the active weights, {sizes.name} alone", share, 0.5)


def report_quantized(bench: Bench) -> None:
    sizes = TOY if bench.simulate else LLAMA_8B
    plain, packed = _report_rates(bench, sizes, None, "int4")
    bench.target(f"Times bfloat16, 4-bit {sizes.name} alone", packed.alone / plain.alone, 2)


def report_prefill(bench: Bench) -> None:
    sizes, load = TOY if bench.simulate else LLAMA_8B, _load(bench)
    print(f"\nMeasured matrix rate: {bench.matrix_rate / 1e12:.0f} TFLOP/s.\n")
    print("| Model | Prompts | Prompt tokens a second | Share of matrix rate |\n|---|---|---|---|")
    with engine(bench, sizes, max_num_batched_tokens=STEP_TOKENS) as timer:
        short = timer.length
        for count, length in (1, short), (load.requests, short), (load.prompts, load.prompt_length):
            rate = timer.prefill(count, length)
            share = rate * sizes.prefill_flops(length) / bench.matrix_rate
            print(f"| {sizes.name} | {count} x {length} | {rate:.0f} | {share:.2f} |", flush=True)
    bench.target(f"Share of matrix rate, {sizes.name} prefill of {count} x {length}", share, 0.5)


def report_sampling(bench: Bench) -> None:
    sizes, requests = TOY if bench.simulate else LLAMA_8B, _load(bench).requests
    with engine(bench, sizes) as timer:
        greedy, top_p = timer.decoding(requests), timer.decoding(requests, **TOP_P)
    print("\nDecoded tokens a second:\n\n| Model | Requests | Greedy | Top-p |\n|---|---|---|---|")
    print(f"| {sizes.name} | {requests} | {greedy:.1f} | {top_p:.1f} |")
    bench.target(f"Top-p as a share of greedy, at {requests} requests", top_p / greedy, 0.95)


def _load(bench: Bench) -> Load:
    return Load(2, 2, 8) if bench.simulate else Load(256, 16, 2048)


def _report_rates(bench: Bench, sizes: Sizes, *quantizations: str | None) -> list[Rates]:
    load, found = _load(bench), []
    matrix_rate = bench.matrix_rate  # Measured while the GPU's memory is free.
    print(
        f"\nTokens a second:\n\n| Model | Weights | Decoding alone | Decoding {load.requests} | "
        f"Prefill of {load.prompts} x {load.prompt_length} | Its share of matrix rate |\n"
        "|---|---|---|---|---|---|"
    )
    for quantization in quantizations:
        with engine(
            bench, sizes, quantization=quantization, max_num_batched_tokens=STEP_TOKENS
        ) as timer:
            prefill = timer.prefill(load.prompts, load.prompt_length)
            found.append(Rates(timer.decoding(1), timer.decoding(load.requests), prefill))
        share = prefill * sizes.prefill_flops(load.prompt_length) / matrix_rate
        cells = sizes.name, quantization or "bfloat16", *(f"{x:.1f}" for x in found[-1])
        print("|", " | ".join(cells), f"| {share:.2f} |", flush=True)
    return found
