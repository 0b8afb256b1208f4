"""The kit on every plugin of this repository. A new folder in plugins/ is found by itself."""

import os
import tomllib
from pathlib import Path

import pytest

from engine_conformance._check import check, check_wheel
from engine_conformance._report import as_text
from engine_conformance._wheel import ENTRY_POINT_GROUP

PLUGINS, LIBRARIES = {"cpu": "cpu"}, {}
for path in sorted(Path(__file__).parents[2].glob("plugins/*/pyproject.toml")):
    groups = tomllib.loads(path.read_text())["project"].get("entry-points", {})
    (PLUGINS if ENTRY_POINT_GROUP in groups else LIBRARIES)[path.parent.name] = str(path.parent)

# In simulation rocm runs cuda's code with other tiles, and all checks would take as long again.
# Unless EVERY_CHECK is set, it gets those that reach each kernel.
SAMPLES = {
    "engine-rocm": [
        *("platform", "worker", "attention", "ops", "generation.offline", "compiler.buckets"),
        *("feature.routed-experts", "feature.latent-attention", "feature.attention-sinks"),
        *("feature.bidirectional-attention", "feature.tensor-parallel"),
    ]
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_is_complete(name):
    report = check_wheel(LIBRARIES[name])
    assert report.passed, as_text(report)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "cpu")) for name in PLUGINS]
)
def test_static(name):
    report = check(PLUGINS[name], tiers=["static"])
    assert report.passed, as_text(report)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", PLUGINS)
def test_running(name):
    """Each plugin must run somewhere: on its device, in simulation, or both."""
    only = () if os.environ.get("EVERY_CHECK") else SAMPLES.get(name, ())
    report = check(PLUGINS[name], tiers=["simulated", "device"], only=only)
    statuses = {tier.status for tier in report.tiers}
    print(as_text(report))
    assert statuses - {"not run"} == {"passed"}, as_text(report)
