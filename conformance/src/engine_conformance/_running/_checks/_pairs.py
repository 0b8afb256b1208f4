"""Checks of features in combination, which the other checks try one at a time."""

from itertools import combinations, zip_longest
from typing import Any

from engine.contract import Feature
from engine_conformance._running._assertions import Skipped, failure_note
from engine_conformance._running._cases import _features as feature_cases
from engine_conformance._running._cases._lora import lora_targets
from engine_conformance._running._cases._multimodal import bidirectional, embeddings
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import NAN_TOKEN, Case, attention_case, projected
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._checks._sampling import check_field_pairs
from engine_conformance._running._fixtures._batches import Seq
from engine_conformance._running._fixtures._comparison import TOLERANCE, assert_correct
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._scenarios import (
    carry_last_tokens,
    draft_and_reject,
    fill_scratch_with_nan,
    fork,
    prefill_and_decode,
)

_CACHE_TOLERANCE = {"int8": 0.2, "fp8_e4m3": 0.3, "fp8_e5m2": 0.6, **TOLERANCE}
_FIX = "Each is right alone, so look for a branch that handles one and leaves out the other."

checks = CheckList()


@checks.add(
    "pairs.layers",
    "each pair of grouped heads, window, softcap, scale, head size and sinks",
    suspect="attention.attend",
    fix=_FIX,
)
def layer_options(harness: Harness) -> None:
    """Every pair of what a `LayerSpec` can ask for."""
    cases = [
        projected(_attention(harness, f"{first} and {second}", a | b), harness.shapes)
        for (first, a), (second, b) in combinations(_options(harness).items(), 2)
    ]
    if not (models := harness.models(cases)):
        raise Skipped("the platform refuses every pair")
    for model in models:
        driver = harness.start(model)
        assert_correct(driver, prefill_and_decode(driver))


@checks.add(
    "pairs.features",
    "all declared features at once, with shared blocks, drafts and NaN",
    suspect="worker.forward",
    fix=_FIX,
)
def features(harness: Harness) -> None:
    """A layer of each kind in one model, in batches with all that a `Batch` can hold."""
    shapes, limits = harness.shapes, harness.long_limits()
    layers = _plain_and_with_all_options(harness, **limits)
    if Feature.CACHE_GROUPS in harness.under_test.capabilities().features:
        layers = [feature_cases.in_group(case, group) for group, case in enumerate(layers)]
    others = [*cases_of(shapes, "feature.experts")[:1], *feature_cases.one_of_each(shapes)]
    others += [
        *feature_cases.rope_positions(shapes)[:1],
        *cases_of(shapes, "feature.torch-modules"),
        bidirectional(shapes, "a bidirectional layer", 2, 2),
        embeddings(shapes),
        lora_targets(shapes)[0],
    ]
    models = harness.models([*layers, *others], **limits)
    # Torch code rules out graphs, and recurrent state rules out drafts. So also go without them.
    plainer = [p for p in models[0].cases if not p.state and p.requires != (Feature.TORCH_MODULES,)]
    for model in dict.fromkeys([*models, harness.model(*plainer)]):
        driver = harness.start(model, **limits)
        assert_correct(driver, _mixed_batches(driver))


@checks.add(
    "pairs.settings",
    "such batches in each dtype and KV cache dtype, and without graphs",
    suspect="attention.attend",
    fix=_FIX,
)
def settings(harness: Harness) -> None:
    """Such batches in each other dtype, each KV cache dtype, and without graphs."""
    capabilities, limits = harness.under_test.capabilities(), harness.long_limits()
    variants: list[dict[str, Any]] = []
    for dtype, kv_dtype in zip_longest(capabilities.dtypes[1:], capabilities.kv_cache_dtypes):
        # Each KV cache dtype meets another dtype than its own, where the platform takes that.
        variant = {"dtype": dtype or capabilities.dtypes[0], "kv_cache_dtype": kv_dtype}
        if harness.under_test.refusal(harness.shapes.model, **variant):
            variants += [variant | {key: None} for key in variant]
        else:
            variants.append(variant)
    if capabilities.buckets:
        variants.append({"enforce_eager": True})
    ran = False
    for variant in variants:
        cases = _plain_and_with_all_options(harness, **limits, **variant)
        for model in harness.models(cases, **limits, **variant):
            with failure_note(f"That is with {variant}."):
                driver, ran = harness.start(model, **limits, **variant), True
                tolerance = _CACHE_TOLERANCE.get(variant.get("kv_cache_dtype", ""), 0)
                assert_correct(driver, _mixed_batches(driver), min_tolerance=tolerance)
    if not ran:
        raise Skipped("the platform has no other dtype, KV cache dtype or mode")


@checks.add(
    "pairs.sampling",
    "each pair of the fields of `Sampling` in one row",
    suspect="sampler.sample",
    fix=_FIX,
)
def sampling(harness: Harness) -> None:
    check_field_pairs(harness)


def _options(harness: Harness) -> dict[str, dict[str, Any]]:
    return {
        "6 heads on 2 KV heads": {"heads": 6, "kv_heads": 2},
        "a window": {"window": harness.under_test.capabilities().block_size + 3},
        "softcap 1.5": {"softcap": 1.5},
        "scale 0.3": {"scale": 0.3},
        "heads of 80": {"head_size": 80},
        "sinks": {"sinks": True},
    }


def _plain_and_with_all_options(harness: Harness, **settings: Any) -> list[Case]:
    """The second layer has as many as the platform takes at once."""
    taken: dict[str, Any] = {}
    for option in _options(harness).values():
        if harness.models([_attention(harness, "", taken | option)], **settings):
            taken |= option
    return [
        _attention(harness, "the full context", {}),
        _attention(harness, f"with {taken}", taken),
    ]


def _attention(harness: Harness, name: str, options: dict[str, Any]) -> Case:
    return attention_case(name, harness.shapes.layer(**{"heads": 2, "kv_heads": 2} | options))


def _mixed_batches(driver: WorkerDriver) -> list[Seq]:
    """Chunks, a shared prefix, drafts and overlap, with NaN wherever the cache is stale."""
    size, spec, capabilities = driver.block_size, driver.model.spec, driver.config.capabilities
    long, short = driver.new_seq(2 * size + 12), driver.new_seq(9)
    if Feature.ROPE_POSITIONS in spec.requires:
        short.rope_offset = feature_cases.ROPE_OFFSET
    if Feature.BIDIRECTIONAL_ATTENTION in spec.requires:
        long.inputs.add_span(size + 1, 2 * size + 4)
    nan_seq = Seq(
        [NAN_TOKEN] * size, short.blocks, group_blocks=short.group_blocks, slot=short.slot
    )
    driver.run_ignoring_logits({nan_seq: size})
    driver.run({long: size - 1, short: 2})
    driver.run({short: 3, long: size})
    child = fork(driver, long, 8)
    long.next_slot = driver.take_slot()
    fill_scratch_with_nan(driver)
    driver.run({child: size + 3, short: 4, long: 2 * size + 7})
    seqs = [long, child, short]
    if capabilities.speculation and not spec.states:
        draft_and_reject(driver, seqs, accepted=1)
    driver.run({seq: len(seq.tokens) - 3 for seq in seqs})
    fill_scratch_with_nan(driver)
    driver.run({seq: len(seq.tokens) - 2 for seq in reversed(seqs)})
    if Feature.OVERLAP in capabilities.features:
        carry_last_tokens(driver, seqs)
    driver.generate(seqs, decodes=1)
    return seqs
