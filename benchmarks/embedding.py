"""Texts embedded a second, by this engine and by sentence-transformers, in alternating turns.

Tokenizing is included, and both cut a text at the model's limit. The peer runs at float32, with
the batch size that it is fastest with. `./dev peers` makes its environment.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np

RUNNER = Path(__file__).parent / "runners" / "run_embedder.py"
PEER_PYTHON = Path(__file__).parents[1] / ".nox/peers/tools/bin/python"
PEER = "sentence-transformers"
BATCH_SIZES = (8, 16, 32, 64, 128)
TARGETS = {"float32": 1.5, "int8": 2.5}


def mixed_texts(count: int, seed: int) -> list[str]:
    """From Python's manual: as many queries as sentences, paragraphs and longer passages."""
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]
    generator, texts = random.Random(seed), []
    for _ in range(count):
        length = generator.randint(*generator.choice([(3, 10), (10, 30), (30, 80), (80, 200)]))
        start = generator.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


class EngineProcess:
    """It has a process of its own, so that no engine's threads or memory disturb another's."""

    def __init__(self, stack: ExitStack, python: str | Path, *arguments: str) -> None:
        self._result = Path(stack.enter_context(tempfile.TemporaryDirectory()), "vectors.npy")
        command = [python, RUNNER, self._result, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.rate(mixed_texts(64, seed=-1), 32)

    def rate(self, texts: list[str], batch_size: int) -> float:
        print(json.dumps([texts, batch_size]), file=self._process.stdin, flush=True)
        if not (seconds := self._process.stdout.readline()):
            sys.exit("An engine has failed, with the error above.")
        return len(texts) / float(seconds)

    def unit_vectors(self) -> np.ndarray:
        vectors = np.load(self._result)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--platform", default="native")
    parser.add_argument(
        "--precisions", nargs="+", choices=[*TARGETS, "bfloat16", "int4"], default=[*TARGETS]
    )
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="the peer's, in place of a search")
    arguments = parser.parse_args()
    if not PEER_PYTHON.exists():
        sys.exit("The peer has no environment. Run `./dev peers` first.")

    with ExitStack() as stack:
        peer = EngineProcess(stack, PEER_PYTHON, arguments.model, PEER)
        ours = {
            name: EngineProcess(stack, sys.executable, arguments.model, arguments.platform, name)
            for name in arguments.precisions
        }
        if not (batch_size := arguments.batch_size):
            # On as many texts as later, since it sorts them by length to save padding.
            trial = mixed_texts(arguments.texts, seed=-2)
            tried = {size: peer.rate(trial, size) for size in BATCH_SIZES}
            print(f"{PEER} by batch size:", *(f"{s}: {rate:.0f}/s" for s, rate in tried.items()))
            batch_size = max(tried, key=tried.__getitem__)
        rates: dict[str, list[float]] = {name: [] for name in (PEER, *ours)}
        cosines = dict.fromkeys(ours, 1.0)
        for seed in range(arguments.rounds):
            texts = mixed_texts(arguments.texts, seed)
            rates[PEER].append(peer.rate(texts, batch_size))
            for name, engine in ours.items():
                rates[name].append(engine.rate(texts, 0))
                least = (engine.unit_vectors() * peer.unit_vectors()).sum(1).min()
                cosines[name] = min(cosines[name], float(least))

    print(
        "| Engine | Texts a second | To the peer | Target | Least cosine |\n|---|---|---|---|---|"
    )
    print(f"| {PEER}, batches of {batch_size} | {median(rates[PEER]):.0f} | | | |")
    for name in ours:
        ratios = [a / b for a, b in zip(rates[name], rates[PEER], strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cells = f"{median(rates[name]):.0f} | {spread} | {TARGETS.get(name, '')}"
        print(f"| {arguments.platform}, {name} | {cells} | {cosines[name]:.5f} |")


if __name__ == "__main__":
    main()
