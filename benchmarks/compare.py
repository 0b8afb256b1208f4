"""This engine beside its peers, in alternating turns on the same prompts and cores.

The figure is output tokens a second, prefill included. Only ratios within one run mean anything.
The first run sets the peers up under .nox/peers, which compiles llama.cpp.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from limits import Machine
from plot import bar_chart
from sides import Side
from transformers import AutoConfig, AutoTokenizer
from workloads import WORKLOADS, Workload

NATIVE = ["openvino", "OpenVINO GenAI", "llama.cpp"]
# By the bits of a weight: a platform of this engine, and then its peers at that precision.
CONTESTS = {16: NATIVE, 8: NATIVE, 32: ["cpu", "transformers"]}


def turns(
    sides: list[Side], workload: Workload, rounds: int, tokenizer: Any
) -> Iterator[list[float]]:
    for side in sides:
        side.generate([prompt[-64:] for prompt in workload.prompts(-1, tokenizer)], 4)
    for seed in range(rounds):
        prompts = workload.prompts(seed, tokenizer)
        results = [side.generate(prompts, workload.output_tokens) for side in sides]
        if workload.is_edit:
            # On real text, a side that is set up wrongly shows at once.
            agreed = os.path.commonprefix([outputs[0] for _, outputs in results])
            assert len(agreed) >= 8, [tokenizer.decode(outputs[0][:16]) for _, outputs in results]
        yield [rate for rate, _ in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", choices=CONTESTS, default=[*CONTESTS])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    model, machine = arguments.model, Machine()
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    print(f"{machine.bytes_a_second / 1e9:.1f} GB/s, {machine.flops_a_second / 1e9:.0f} GFLOP/s\n")
    print("| Workload | Bits | engine | Peers | To the faster peer | Of the limit |")
    print("|---|---|---|---|---|---|")

    chart, costs = {}, []
    for bits in arguments.bits:
        names = [n for n in arguments.workloads if bits < 32 or n in ("single", "batch")]
        for lookup in sorted({WORKLOADS[name].is_edit for name in names}):
            with ExitStack() as stack:
                sides = [
                    stack.enter_context(closing(Side(n, model, bits, lookup)))
                    for n in CONTESTS[bits]
                ]
                for name in (n for n in names if WORKLOADS[n].is_edit == lookup):
                    rounds = list(turns(sides, WORKLOADS[name], arguments.rounds, tokenizer))
                    ours, *theirs = map(median, zip(*rounds, strict=True))
                    peers = {side.name: rate for side, rate in zip(sides[1:], theirs, strict=True)}
                    faster = 1 + theirs.index(max(theirs))
                    ratios = [rates[0] / rates[faster] for rates in rounds]
                    limit = machine.limit(WORKLOADS[name], config, bits)
                    cells = [
                        f"{name} | {bits} | {ours:.1f} (`{sides[0].name}`)",
                        ", ".join(f"{peer} {rate:.1f}" for peer, rate in peers.items()),
                        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                        f"{ours / limit:.0%}" if limit else "",
                    ]
                    print(f"| {' | '.join(cells)} |", flush=True)
                    chart[f"{name}, {bits}-bit"] = {f"engine ({sides[0].name})": ours, **peers}
                if not lookup:
                    costs += [
                        (s.name, bits, s.seconds_to_first_token, s.peak_megabytes()) for s in sides
                    ]

    print("\n| Side | Bits | Start to first token, s | Peak memory, MiB |\n|---|---|---|---|")
    for name, bits, seconds, megabytes in costs:
        print(f"| {name} | {bits} | {seconds:.1f} | {megabytes:.0f} |")
    if arguments.plot:
        arguments.plot.write_text(bar_chart(f"{model}: output tokens a second", chart))


if __name__ == "__main__":
    main()
