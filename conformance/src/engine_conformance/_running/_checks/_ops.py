"""Checks of each op and each shape of attention. Their cases are in `_cases/_ops.py`."""

from contextlib import suppress
from functools import partial

from engine_conformance._running._assertions import Failed, failure_note
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import Case
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._scenarios import prefill_and_decode

checks = CheckList()


def check_cases(harness: Harness, check: str) -> None:
    cases = cases_of(harness.shapes, check)
    for case in cases:
        for feature in case.requires:
            harness.skip_unless_declared(feature)
        harness.under_test.capabilities(harness.model(case).spec)
    try:
        for driver, seqs in harness.shared_runs(cases_of(harness.shapes), cases):
            assert_correct(driver, seqs, cases)
    except Failed as failure:
        if _passes_unbatched(harness, cases):
            failure.found += "\nOne sequence alone is right, so look at how a batch is taken apart."
        raise


def _passes_unbatched(harness: Harness, cases: list[Case]) -> bool:
    with suppress(Exception):
        driver = harness.start(harness.model(*cases))
        assert_correct(driver, prefill_and_decode(driver, batched=False))
        return True
    return False


def _add_cases(id: str, description: str, suspect: str, fix: str) -> None:
    checks.add(id, description, suspect=suspect, fix=fix)(partial(check_cases, check=id))


def _add_shape(name: str, description: str, fix: str) -> None:
    fix = f"{fix} If the device cannot, raise Unsupported in `capabilities`."
    _add_cases(f"attention.{name}", description, "attention.attend", fix)


def _add_op(name: str, description: str) -> None:
    method = name.replace("-", "_")
    fix = f"Compute what `Ops.{method}` describes, and leave its arguments unchanged."
    _add_cases(f"ops.{name}", description, f"ops.{method}", fix)


_add_shape("causal", "a token sees itself and all before it", "Mask just the later positions.")
_add_shape("grouped-heads", "6 heads on 2 KV heads", "Read KV head `h // (heads // kv_heads)`.")
for size in 32, 64, 80, 128:
    _add_shape(f"head-size-{size}", f"heads of {size} channels", "Handle this head size.")
_add_shape("scale", "a scale that is not the usual one", "Use `LayerSpec.scale`.")
_add_shape("window", "a sliding window", "See `window` tokens, the query's own among them.")
_add_shape("softcap", "capped scores", "Cap the scores after scaling and before masking.")
_add_op("embedding", "`embedding`")
_add_op("linear", "`linear`, with a bias")
_add_op("rms-norm", "`rms_norm`, of rows and of heads")
_add_op("add-rms-norm", "`add_rms_norm`, `add` and `scale`")
_add_op("layer-norm", "`layer_norm`")
_add_op("rope", "`rope`, on all of a head and on half")
_add_op("activation", "`activation`, of each kind")
_add_op("gated-activation", "`gated_activation`, of each kind")
_add_op("softcap", "`softcap`")


@checks.add(
    "feature.experts",
    "`experts`, renormalized and not, also inside graphs",
    suspect="ops.experts",
    fix="Compute what `ExpertOps.experts` describes, or drop Feature.EXPERTS.",
)
def experts(harness: Harness) -> None:
    """Also without the shared model's torch code, for which a platform may drop its graphs."""
    check_cases(harness, "feature.experts")
    for model in harness.models(cases_of(harness.shapes, "feature.experts")):
        if harness.under_test.capabilities(model.spec).buckets:
            with failure_note("That is in a model without torch code, which runs in buckets."):
                driver = harness.start(model)
                assert_correct(driver, prefill_and_decode(driver))


_add_cases(
    "feature.torch-modules",
    "a model runs torch code of its own between ops",
    "platform.create_worker",
    "Give models torch tensors, or drop Feature.TORCH_MODULES.",
)
