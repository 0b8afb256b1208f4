"""The running tiers as a whole: their processes, and what happens when a plugin takes one down."""

import os
import subprocess
import sys

import pytest

from engine_conformance._results import Installed, TierUnavailable, UsageError
from engine_conformance._running import run_tier

from support.plugins import cpu_variant, install_plugin


def installed(folder, body="pass", **keywords):
    install_plugin(folder, "acme", cpu_variant(body), **keywords)
    env = os.environ | {"PYTHONPATH": str(folder)}
    return Installed(platform="acme", env=env, cwd=folder, site=folder)


def with_softcap(statement):
    """A platform whose `softcap` op runs the statement."""
    return f"""
        def create_worker(self, config):
            import os, threading
            from engine import sdk
            class Ops(sdk.TorchOps):
                def softcap(self, x, cap):
                    {statement}
            device = sdk.TorchDevice(config)
            parts = self.create_attention(config), self.create_compiler(config)
            return sdk.TorchWorker(device, *parts, ops=Ops(device))
    """


def source_line(folder, finding):
    return (folder / finding.file).read_text().splitlines()[finding.line - 1].strip()


def test_importing_the_tiers_and_the_template_loads_no_torch():
    code = "import sys, engine_conformance._running, engine_conformance._template\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_a_tier_that_cannot_run_says_why(tmp_path):
    plugin = installed(
        tmp_path,
        """
        def probe(self, host):
            return Probe(status=Status.ABSENT, reason="no /dev/acme", remedy="plug it in")
        """,
    )
    with pytest.raises(TierUnavailable, match=r"(?s)no /dev/acme.*plug it in"):
        run_tier(plugin, "device", {})
    with pytest.raises(TierUnavailable, match="no simulation"):
        run_tier(plugin, "simulated", {})


@pytest.mark.slow
def test_a_feature_that_core_would_ignore_is_not_checked(tmp_path):
    plugin = installed(tmp_path, requires="core>=1.0,<2")
    (outcome,) = run_tier(plugin, "device", {}, only=["feature.primitives"])
    assert "does not declare Feature.PRIMITIVES" in outcome.skipped


def test_an_unknown_option_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="no option 'speed'"):
        run_tier(installed(tmp_path), "device", {"speed": "11"})


def test_a_plugin_that_cannot_load_has_one_finding_and_passes_nothing(tmp_path):
    first, *rest = run_tier(installed(tmp_path, "import missing_sdk"), "device", {})
    assert "missing_sdk" in first.findings[0].found
    assert {outcome.skipped for outcome in rest} == {
        "it cannot run until device.platform.capabilities passes"
    }


@pytest.mark.slow
def test_a_crash_is_a_finding_at_its_line_and_later_checks_run(tmp_path):
    plugin = installed(tmp_path, with_softcap("os.abort()"))
    only = ["ops.linear", "ops.softcap", "sampling.greedy"]
    linear, softcap, greedy = run_tier(plugin, "device", {}, only=only)
    (finding,) = softcap.findings
    assert (finding.check, finding.file) == ("device.ops.softcap", "engine_acme.py")
    assert "signal 6" in finding.found
    assert source_line(tmp_path, finding) == "os.abort()"
    # The first shared a model with the op that crashed.
    assert [(o.findings, o.skipped) for o in (linear, greedy)] == [((), None)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "time_limit", "found"),
    [("os._exit(0)", None, "exited early"), ("threading.Event().wait()", 2, "still running")],
)
def test_an_exit_or_a_hang_is_a_finding(tmp_path, statement, time_limit, found):
    plugin = installed(tmp_path, with_softcap(statement))
    (outcome,) = run_tier(plugin, "device", {}, only=["ops.softcap"], time_limit=time_limit)
    assert found in outcome.findings[0].found


@pytest.mark.slow
def test_the_environment_is_set_before_torch_is_imported(tmp_path):
    plugin = installed(
        tmp_path,
        """
        def capabilities(self, *arguments):
            environments = ({"TORCH_LOGS": "+dynamo"},)
            return replace(super().capabilities(*arguments), environments=environments)
        def create_worker(self, config):
            import logging
            assert logging.getLogger("torch._dynamo").level == logging.DEBUG
            return super().create_worker(config)
        """,
    )
    (outcome,) = run_tier(plugin, "device", {}, only=["worker.runs"])
    assert (outcome.findings, outcome.skipped) == ((), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "method", "expected"),
    [
        ("generation.offline", "def add_rms_norm(self, x, r, w, e): return x, x + r", "logprob"),
        ("generation.http", "def add_rms_norm(self, x, r, w, e): return x, x + r", "greedy"),
        ("feature.tensor-parallel", "def all_reduce(self, x): return x", "logprob"),
    ],
)
def test_a_fault_shows_in_generation(tmp_path, check, method, expected):
    body = with_softcap("pass").replace("def softcap(", f"{method}\n{' ' * 16}def unused(")
    (outcome,) = run_tier(installed(tmp_path, body), "device", {}, only=[check])
    assert expected in outcome.findings[0].expected


@pytest.mark.slow
def test_a_run_goes_past_a_waived_finding_and_stops_at_the_next(tmp_path):
    body = "def create_worker(self, config): raise OSError('no driver')"
    only = ["ops.linear", "ops.softcap", "sampling.greedy"]
    outcomes = run_tier(
        installed(tmp_path, body),
        "device",
        {},
        only=only,
        stop_at=lambda outcome: outcome.check != "device.ops.linear",
    )
    assert [bool(outcome.findings) for outcome in outcomes] == [True, True, False]
    assert outcomes[-1].skipped == "left out by --fail-fast"
