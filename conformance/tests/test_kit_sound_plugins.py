"""Sound plugins with limits of their own pass, and a fault is reported once and for what it is."""

import pytest

from engine_conformance._check import check
from engine_conformance._report import CheckResult, as_text
from engine_conformance._results import Finding
from engine_conformance._running import CHECKS
from engine_conformance._running._causes import without_consequences
from engine_conformance._running._runner import run_check

from support.template import (
    WORKER,
    compiler,
    edit,
    ops,
    planted,
    worker,
    write_edited,
)


def refusing(condition, message):
    refusal = f"        if {condition}:\n            raise Unsupported({message!r})\n"
    return edit("        # Refuse whatever", f"{refusal}        # Refuse whatever")


# Each refuses a shape, and then relies on that.
HEADS_OF_64 = refusing("any(x.head_size != 64 for x in model.layers)", "Heads have 64.") + edit(
    "        cache.keys.flatten", "        assert q.shape[2] == 64\n        cache.keys.flatten"
)
CONTEXT_OF_128 = refusing("config.max_model_len % 128", "Contexts come in 128s.") + edit(
    "        self._device = device\n",
    "        self._device = device\n        assert device.config.max_model_len % 128 == 0\n",
)
WIDTHS_OF_64 = refusing("model.hidden_size % 64", "Widths come in 64s.")
PICKY = """
class Ops(sdk.TorchOps):
    def linear(self, x, *rest):
        assert x.shape[1] % 64 == 0
        return super().linear(x, *rest)

    def rms_norm(self, x, *rest):
        assert x.shape[-1] % 64 == 0
        return super().rms_norm(x, *rest)

    def experts(self, x, *rest):
        return super().experts(x, *rest)


class Sampler(sdk.Sampler):
    def sample(self, logits, sampling):
        if logits.isnan().any():
            raise FloatingPointError("NaN logits")
        return super().sample(logits, sampling)
"""
WITH_PICKY_PARTS = edit(
    WORKER, f"{WORKER}, ops=Ops(_device(config)), sampler=Sampler(_device(config))"
)
IN_A_MODULE = edit(
    "        return sdk.TorchWorker(",
    "        from ._attention import Ops, Sampler\n\n        return sdk.TorchWorker(",
) + edit("class Cache(", f"{PICKY}\n\nclass Cache(")
SOUND = HEADS_OF_64 + CONTEXT_OF_128 + WIDTHS_OF_64 + WITH_PICKY_PARTS + IN_A_MODULE
FEATURES = edit(
    "Feature.OVERLAP,",
    "Feature.OVERLAP, Feature.PRIMITIVES, Feature.ROUTED_EXPERTS, Feature.CAUSAL_CONV,"
    " Feature.ROPE_POSITIONS, Feature.SELECTIVE_SCAN,",
)


@pytest.mark.slow
def test_a_plugin_that_takes_few_shapes_and_no_nan_passes_and_is_told_what_it_refused(tmp_path):
    report = check(str(write_edited(tmp_path, SOUND)), tiers=["static", "simulated"])
    assert report.passed, as_text(report)
    checks = {each.id.removeprefix("simulated."): each for each in report.tiers[1].checks}
    assert "Heads have 64." in checks["platform.shapes"].skipped
    assert "Widths come in 64s." in checks["platform.shapes"].skipped
    assert "NaN logits" in checks["sampling.nan"].skipped
    ran = "ops.rope", "attention.stale", "size.context", "pairs.features", "generation.http"
    assert {checks[id].status for id in ran} == {"passed"}


def test_the_parts_of_newer_features_keep_to_its_widths_too(tmp_path):
    edits = SOUND + FEATURES + edit("x.shape[-1] % 64", "x.shape[-1] % 16")
    with planted(tmp_path, edits) as harness:
        for id in "feature.primitives", "feature.causal-conv", "feature.rope-positions":
            outcome = run_check(harness, CHECKS[id])
            assert (outcome.findings, outcome.skipped) == ((), None)


def test_a_size_is_checked_as_far_as_the_plugin_takes_it(tmp_path):
    with planted(tmp_path, refusing("config.max_model_len > 4096", "4k at most.")) as harness:
        skipped = run_check(harness, CHECKS["size.context"]).skipped
    assert (
        skipped == "right with 4,096 tokens of context; the platform refuses 131,072: 4k at most."
    )


def test_without_grouped_heads_a_check_runs_on_others_or_is_skipped(tmp_path):
    edits = refusing("any(x.heads != x.kv_heads for x in model.layers)", "No GQA.")
    with planted(tmp_path, edits) as harness:
        assert "No GQA." in run_check(harness, CHECKS["values.scores"]).skipped
        outcome = run_check(harness, CHECKS["size.block-numbers"])
    assert (outcome.findings, outcome.skipped) == ((), None)


def test_warm_up_is_skipped_where_the_kit_cannot_see_a_compilation(tmp_path):
    with planted(tmp_path, compiler("return lambda *inputs: fn(*inputs)")) as harness:
        assert "cannot see" in run_check(harness, CHECKS["compiler.warm-up"]).skipped


def test_a_future_that_never_completes_is_named(tmp_path):
    edits = worker("def sample(self, s):\n    return type(super().sample(s))()")
    with planted(tmp_path, edits, time_limit=0.2) as harness:
        (finding,) = run_check(harness, CHECKS["worker.runs"]).findings
    assert "never completed" in finding.found


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (edit("distance >= 0", "distance >= -1"), "attention.causal"),
        (
            ops("def linear(self, x, m, b):\n    return super().linear(x, m, b) * 2"),
            "worker.logits",
        ),
        (
            edit("batch.block_tables)", "batch.block_tables[0 * batch.past_lens])"),
            "attention.causal",
        ),
    ],
    ids=["mask", "linear", "block tables"],
)
def test_one_fault_fails_one_check(tmp_path, edits, cause):
    quick = "worker.logits", "attention.", "ops.", "feature.", "sampling.greedy", "pairs.features"
    ids = [id for id in CHECKS if id.startswith(quick) and not CHECKS[id].whole_engine]
    with planted(tmp_path, edits) as harness:
        outcomes = [run_check(harness, CHECKS[id]) for id in ids if id != "attention.stale"]
    checks = [CheckResult(id=f"simulated.{o.check}", findings=o.findings) for o in outcomes]
    assert sum(each.status == "failed" for each in checks) > 4
    shown = without_consequences(checks)
    assert [each.id for each in shown if each.status == "failed"] == [f"simulated.{cause}"]
    assert all(cause in each.skipped for each in shown if each.skipped)
    (found,) = [finding.found for each in shown for finding in each.findings]
    assert ("One sequence alone is right" in found) == ("block_tables" in edits[0][0])


def test_a_waived_finding_hides_no_other_and_unrelated_faults_all_show():
    findings = (Finding(check="", expected="", found="", fix=""),)
    checks = [
        CheckResult(id="device.attention.causal", findings=findings, waiver="A known erratum."),
        *(
            CheckResult(id=f"device.{id}", findings=findings)
            for id in ("attention.window", "ops.linear")
        ),
        CheckResult(id="device.sampling.top-k", findings=findings),
    ]
    assert list(without_consequences(checks)) == checks
