"""The kit's template plugin, with edits to its source."""

import importlib
import sys
from contextlib import closing, contextmanager
from unittest import mock

from engine import sdk
from engine.contract import Host
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._platform import PlatformUnderTest
from engine_conformance._template import write_plugin

IMPORTS = """
from dataclasses import replace
import numpy as np
import torch
"""
WORKER = "_device(config), self.create_attention(config), self.create_compiler(config)"
CAPABILITIES = "block_size=16,"


def edit(old, new):
    return [(old, new)]


def added(source):
    return edit("@hookimpl", f"{IMPORTS}\n{source}\n\n@hookimpl")


def declared(field):
    return edit(CAPABILITIES, f"{CAPABILITIES} {field},")


def overridden(base, method):
    return added(f"class Faulty({base}):\n    " + method.strip().replace("\n", "\n    "))


def worker(method):
    return edit("return sdk.TorchWorker(", "return Faulty(") + overridden("sdk.TorchWorker", method)


def ops(method):
    passed = edit(WORKER, f"{WORKER}, ops=Faulty(_device(config))")
    return passed + overridden("sdk.TorchOps", method)


def compiler(body):
    method = f"def compile(self, fn, example_inputs, bucket, cache_dir):\n    {body}"
    passed = edit("return sdk.EagerCompiler()", "return Faulty()")
    return passed + overridden("sdk.EagerCompiler", method)


def sampler(change):
    method = f"def sample(self, logits, s):\n    return super().sample(logits, {change})"
    passed = edit(WORKER, f"{WORKER}, sampler=Faulty(_device(config))")
    return passed + overridden("sdk.Sampler", method)


def adjusted(change):
    return sampler(f"replace(s, adjustments=[replace(a, {change}) for a in s.adjustments])")


BUCKET = "buckets=(Bucket(sequences=4, query_len=1, context_len=4096, logit_rows=4),)"
WITH_BUCKET = (
    declared(BUCKET)
    + edit("    Capabilities,", "    Bucket, Capabilities,")
    + edit("self._block_size)\n", "self._block_size, bucket)\n")
    + edit("q.split(", "q[: sum(meta.query_lens)].split(")
    + edit("in sequences])", "in sequences] + [q[sum(meta.query_lens) :].flatten(1)])")
)


def write_edited(folder, edits):
    write_plugin("acme", folder)
    sources = list((folder / "src/engine_acme").glob("*.py"))
    for old, new in edits:
        (path,) = [path for path in sources if old in path.read_text()]
        path.write_text(path.read_text().replace(old, new))
    return folder


@contextmanager
def planted(folder, edits, **settings):
    """A harness for the template with these edits, in this process."""
    sources = write_edited(folder / "plugin", edits) / "src"
    with (
        mock.patch.object(sys, "path", [str(sources), *sys.path]),
        mock.patch.object(sdk.TorchOps, "scale", sdk.TorchOps.scale),
    ):
        try:
            platform = importlib.import_module("engine_acme").engine_platform()
            probe = platform.probe_simulation(Host())
            under_test = PlatformUnderTest(
                name="acme", platform=platform, probe=probe, simulate=True, options={}
            )
            harness = Harness(under_test, folder, **settings)
            with closing(harness.watch_core()):
                yield harness
        finally:
            for name in ("engine_acme", "engine_acme._attention"):
                sys.modules.pop(name, None)
