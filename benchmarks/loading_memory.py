"""Peak resident memory of loading a model, against what the loaded model holds.

    python benchmarks/loading_memory.py MODEL [--dtype float32] [--ranks 1]

With several ranks it loads the last one's share. No KV cache is allocated. Linux only.
"""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace

import torch

from engine import sdk
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.registry import define
from engine.models.sharding import Shard
from engine.models.source import model_source


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class CountingOps(sdk.TorchOps):
    mebibytes = 0

    def constant(self, weight):
        tensor = super().constant(weight)
        self.mebibytes += tensor.nbytes / 2**20
        return tensor


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--ranks", type=int, default=1)
    arguments = parser.parse_args()
    repository = Repository(arguments.model)
    definition = define(read_config(repository), repository)
    source = model_source(definition, repository, 1024, Shard(arguments.ranks - 1, arguments.ranks))
    ops = CountingOps(sdk.TorchDevice(SimpleNamespace(dtype=arguments.dtype)))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = mebibytes("VmRSS")
    with torch.no_grad():
        source.build(ops)
    peak = mebibytes("VmHWM") - before
    print(f"Loaded {ops.mebibytes:.0f} MiB, peak {peak:.0f} MiB: {peak / ops.mebibytes:.2f}x")


if __name__ == "__main__":
    main()
