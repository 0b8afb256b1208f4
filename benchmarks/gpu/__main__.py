"""The conformance kit's device tier and the GPU benchmark: `python benchmarks/gpu`.

It downloads nothing. It exits with 1 if the device tier fails, or a target is missed.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

PARTS = ("conformance", "attention", "generation")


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
    from measuring import Bench

    if not (simulate or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no GPU. Run `engine doctor`, or add --simulate.")
    bench = Bench(
        arguments.platform or ("rocm" if torch.version.hip else "cuda"), simulate, arguments.rounds
    )

    conforms = True
    if "conformance" in arguments.only:
        plugin = Path(__file__).resolve().parents[2] / "plugins" / f"engine-{bench.platform}"
        tier = "simulated" if simulate else "device"
        command = [sys.executable, "-m", "engine_conformance", "check", plugin, "--tier", tier]
        conforms = subprocess.run(command).returncode == 0
        print(f"\nThe {tier} tier {'passed' if conforms else 'FAILED'}.\n", flush=True)

    print(bench.heading(), flush=True)
    if "attention" in arguments.only:
        report_attention(bench)
    if "generation" in arguments.only:
        report_generation(bench)
    return 0 if bench.report_targets() and conforms else 1


if __name__ == "__main__":
    sys.exit(main())
