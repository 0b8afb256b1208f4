"""The conformance kit's device tier and the GPU benchmark: `python benchmarks/gpu`.

It downloads nothing. `experts` needs a GPU of 80 GB, and the other parts one of 40 GB.
It exits with 1 if the device tier fails, or a target is missed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

PARTS = ("conformance", "attention", "generation", "experts", "quantized", "prefill", "sampling")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/gpu", description=__doc__)
    parser.add_argument("--platform", choices=("rocm", "cuda"), help="default: that of torch")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument(
        "--simulate", action="store_true", help="try this program at toy sizes, with no GPU"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    simulate = arguments.simulate
    # Triton and the hub's client read these as they are imported.
    os.environ.update(TRITON_INTERPRET=str(int(simulate)), HF_HUB_OFFLINE="1")
    import torch
    from attention import report_attention
    from generation import report_generation
    from measuring import Benchmark
    from workloads import report_experts, report_prefill, report_quantized, report_sampling

    if not (simulate or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no GPU. Run `engine doctor`, or add --simulate.")
    benchmark = Benchmark(
        arguments.platform or ("rocm" if torch.version.hip else "cuda"), simulate, arguments.rounds
    )

    passed = True
    if "conformance" in arguments.only:
        plugin = Path(__file__).resolve().parents[2] / "plugins" / f"engine-{benchmark.platform}"
        tier = "simulated" if simulate else "device"
        command = [sys.executable, "-m", "engine_conformance", "check", plugin, "--tier", tier]
        passed = subprocess.run(command).returncode == 0
        print(f"\nThe {tier} tier {'passed' if passed else 'FAILED'}.\n", flush=True)

    print(benchmark.heading(), flush=True)
    reports = {
        "attention": report_attention,
        "generation": report_generation,
        "experts": report_experts,
        "quantized": report_quantized,
        "prefill": report_prefill,
        "sampling": report_sampling,
    }
    for part, report in reports.items():
        if part in arguments.only:
            print(f"\n## {part}{', SIMULATED' * simulate}", flush=True)
            start = time.monotonic()
            report(benchmark)
            passed &= benchmark.report_targets()
            print(f"\nThis part took {time.monotonic() - start:.0f} s.", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
