"""`openvino` at 16 bits beside transformers at float32, in alternating turns."""

from contextlib import closing
from statistics import median

from compare import turns
from sides import Side
from transformers import AutoTokenizer
from workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print("| Workload | `openvino`, 16-bit | transformers, float32 | Ratio |\n|---|---|---|---|")
    with (
        closing(Side("openvino", MODEL, 16, lookup=False)) as engine,
        closing(Side("transformers", MODEL, 32, lookup=False)) as peer,
    ):
        for name in ("single", "batch"):
            rounds = list(turns([engine, peer], WORKLOADS[name], 3, tokenizer))
            ours, theirs = map(median, zip(*rounds, strict=True))
            ratios = [mine / other for mine, other in rounds]
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
