"""This engine beside its peers, in alternating turns on the same prompts and cores.

The figure is tokens a second, prefill included. Only ratios within one run mean anything.
The first run sets the peers up in PEERS_DIR, or else .nox/peers, which compiles llama.cpp.
"""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from engines import GGUF_TYPES, PEER_PACKAGES, EngineProcess
from limits import Machine, matrix_weights
from plot import bar_chart
from transformers import AutoConfig, AutoTokenizer
from workloads import SHORT_WORKLOADS, WORKLOADS, Workload


def measure_rounds(
    engines: list[EngineProcess], workload: Workload, rounds: int, tokenizer: Any
) -> Iterator[list[float]]:
    warm_up = workload.prompts(-1, tokenizer)
    for engine in engines:
        engine.generate(warm_up if workload.cached_tokens else [p[-64:] for p in warm_up], 4)
    for seed in range(rounds):
        prompts = workload.prompts(seed, tokenizer)
        results = [engine.generate(prompts, workload.output_tokens) for engine in engines]
        if workload.is_edit:
            # On real text, an engine that is set up wrongly shows at once.
            agreed = os.path.commonprefix([outputs[0] for _, outputs in results])
            assert len(agreed) >= 8, [tokenizer.decode(outputs[0][:16]) for _, outputs in results]
        yield [workload.counted_tokens / seconds for seconds, _ in results]


def compare(
    engines: list[EngineProcess],
    workload: Workload,
    bits: int | str,
    rounds: int,
    config: Any,
    tokenizer: Any,
) -> tuple[dict[str, float], str]:
    """Each engine's median rate, and the cells of the table."""
    rates, shares = [], []
    for turn in measure_rounds(engines, workload, rounds, tokenizer):
        rates.append(turn)
        if workload in (WORKLOADS["single"], SHORT_WORKLOADS["single"]):
            shares.append(turn[0] / Machine().limit(workload, config, GGUF_TYPES.get(bits, bits)))
    ours, *theirs = map(median, zip(*rates, strict=True))
    faster = 1 + theirs.index(max(theirs))
    ratios = [turn[0] / turn[faster] for turn in rates]
    cells = [
        *(f"{rate:.1f}" for rate in (ours, *theirs)),
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{median(shares):.0%}" if shares else "",
    ]
    names = [f"engine ({engines[0].name})", *(engine.name for engine in engines[1:])]
    return dict(zip(names, (ours, *theirs), strict=True)), " | ".join(cells)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--platform", default="native")
    parser.add_argument(
        "--peers", nargs="+", choices=[*PEER_PACKAGES, "transformers"], default=[*PEER_PACKAGES]
    )
    parser.add_argument("--bits", type=int, nargs="+", choices=(32, 16, 8, 4), default=[16, 8, 4])
    parser.add_argument(
        "--gguf", nargs="+", choices=GGUF_TYPES, help="the same file as llama.cpp, for --bits"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--restarts", type=int, default=3, help="to time later starts; 0 for none")
    parser.add_argument("--dtype", help="this engine's, in place of what --bits implies")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    if arguments.gguf:
        arguments.bits, arguments.peers = arguments.gguf, ["llama.cpp"]
    return arguments


def main() -> None:
    arguments, machine = parse_arguments(), Machine()
    model, names = arguments.model, [arguments.platform, *arguments.peers]
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    offered = SHORT_WORKLOADS if sum(matrix_weights(config)) > 1e9 else WORKLOADS
    workloads = {name: offered[name] for name in arguments.workloads if name in offered}
    cpu = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    print(f"{cpu}: {machine.bytes_per_second / 1e9:.1f} GB/s, ", end="")
    print(f"{machine.flops_per_second / 1e9:.0f} GFLOP/s\n")
    print(f"| Workload | Bits | {' | '.join(names)} | To the faster peer | Of the limit |")
    print("|---" * (len(names) + 4) + "|")

    chart, costs = {}, []
    for bits in arguments.bits:
        for lookup in sorted({workload.is_edit for workload in workloads.values()}):
            with ExitStack() as stack:
                engines = [
                    stack.enter_context(
                        closing(EngineProcess(name, model, bits, lookup, arguments.dtype))
                    )
                    for name in names
                ]
                for name, workload in workloads.items():
                    if workload.is_edit == lookup:
                        rates, cells = compare(
                            engines, workload, bits, arguments.rounds, config, tokenizer
                        )
                        print(f"| {name} | {bits} | {cells} |", flush=True)
                        chart[f"{name}, {bits}-bit"] = rates
                if not lookup:
                    costs += _costs(engines, bits, arguments.restarts)

    print("\n| Engine | Bits | First start, s | Later starts, s | Peak memory, MiB |")
    print("|---|---|---|---|---|", *costs, sep="\n")
    if arguments.plot:
        arguments.plot.write_text(bar_chart(f"{model}: tokens a second", chart))


def _costs(engines: list[EngineProcess], bits: int | str, restarts: int) -> list[str]:
    first = [(engine.seconds_to_first_token, engine.peak_megabytes()) for engine in engines]
    rounds = [[engine.restart() for engine in engines] for _ in range(restarts)]
    later = [f"{median(starts):.2f}" for starts in zip(*rounds, strict=True)] or [""] * len(engines)
    return [
        f"| {engine.name} | {bits} | {seconds:.1f} | {again} | {megabytes:.0f} |"
        for engine, (seconds, megabytes), again in zip(engines, first, later, strict=True)
    ]


if __name__ == "__main__":
    main()
