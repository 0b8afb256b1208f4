"""Milliseconds that the samplers take for a step, on made-up logits.

python benchmarks/sampler.py [--device cuda] [--rows 1 32 256]
"""

import argparse
import statistics
import time
from types import SimpleNamespace

import numpy as np
import torch

from engine import sdk
from engine.contract import Sampling

# Temperature, top-k and top-p.
SETTINGS = {
    "greedy": (0, 0, 1),
    "temperature": (1, 0, 1),
    "top-p 0.9": (0.6, 0, 0.9),
    "top-p 0.1": (1, 0, 0.1),
    "top-k 20, top-p 0.8": (0.7, 20, 0.8),
}


class Device(sdk.TorchDevice):
    @property
    def torch_device(self):
        return torch.device(self.config.device)

    def upload(self, array):
        if self.config.device == "cpu":
            return super().upload(array)
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)


def milliseconds(sampler, logits, setting, repeats):
    rows, (temperature, top_k, top_p), times = len(logits), setting, []
    for repeat in range(1 + repeats):
        sampling = Sampling(
            temperature=np.full(rows, temperature, np.float32),
            min_p=np.zeros(rows, np.float32),
            top_k=np.full(rows, top_k, np.int32),
            top_p=np.full(rows, top_p, np.float32),
            seeds=np.arange(rows, dtype=np.uint64) + repeat * rows,
            forced_ids=np.full(rows, -1, np.int32),
        )
        start = time.perf_counter()
        sampler.sample(logits, sampling).result()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--vocab-size", type=int, default=151_936)
    options = parser.parse_args()
    on_device = sdk.Sampler(Device(SimpleNamespace(dtype="float32", device=options.device)))
    print("| Sampler | Rows |", " | ".join(SETTINGS), "|")
    print("|---" * (2 + len(SETTINGS)) + "|")
    for rows in options.rows:
        logits = np.random.default_rng(0).standard_normal((rows, options.vocab_size), np.float32)
        logits *= 3
        samplers = {
            f"torch, {options.device}": (on_device, torch.tensor(logits).to(options.device))
        }
        if options.device == "cpu":
            samplers["numpy"] = sdk.NumpySampler(), logits
        for name, sampler in samplers.items():
            times = (milliseconds(*sampler, s, max(5, 128 // rows)) for s in SETTINGS.values())
            print(f"| {name} | {rows} |", " | ".join(f"{ms:.2f}" for ms in times), "|", flush=True)


if __name__ == "__main__":
    main()
