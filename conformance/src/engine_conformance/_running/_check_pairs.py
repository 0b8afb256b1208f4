"""Checks of features at once, which the other checks try apart."""

from itertools import combinations, zip_longest
from typing import Any

from engine.contract import Feature
from engine_conformance._running import _extra_parts as extra_parts
from engine_conformance._running import _feature_parts as feature_parts
from engine_conformance._running._batches import Text
from engine_conformance._running._bench import Bench
from engine_conformance._running._check_features import fork, poison_scratch
from engine_conformance._running._check_paging import carry_last_tokens, guess_and_reject
from engine_conformance._running._judging import TOLERANCE, exercise, judge
from engine_conformance._running._parts import parts_of
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import POISON, Part, attention_part, projected
from engine_conformance._running._verdicts import Skipped, noting

_CACHE_TOLERANCE = {"int8": 0.2, "fp8_e4m3": 0.3, "fp8_e5m2": 0.6, **TOLERANCE}


def layer_options(bench: Bench) -> None:
    """Every pair of what a `LayerSpec` can ask for."""
    parts = [
        projected(_attention(bench, f"{first} and {second}", a | b), bench.shapes)
        for (first, a), (second, b) in combinations(_options(bench).items(), 2)
    ]
    if not (models := bench.models(parts)):
        raise Skipped("the platform refuses every pair")
    for model in models:
        rig = bench.rig(model)
        judge(rig, exercise(rig))


def features(bench: Bench) -> None:
    """A layer of each kind in one model, in batches with all that a `Batch` can hold."""
    shapes, limits = bench.shapes, bench.long_limits()
    layers = _plain_and_with_all_options(bench, **limits)
    if Feature.CACHE_GROUPS in bench.subject.capabilities().features:
        layers = [feature_parts.in_group(part, group) for group, part in enumerate(layers)]
    others = [*parts_of(shapes, "feature.experts")[:1], *feature_parts.one_of_each(shapes)]
    others += [
        *feature_parts.rope_positions(shapes)[:1],
        *parts_of(shapes, "feature.torch-modules"),
        extra_parts.bidirectional(shapes, "a bidirectional layer", 2, 2),
        extra_parts.embeddings(shapes),
        extra_parts.lora_targets(shapes)[0],
    ]
    models = bench.models([*layers, *others], **limits)
    # Torch code rules out graphs, and recurrent state rules out drafts. So also go without them.
    plainer = [p for p in models[0].parts if not p.state and p.requires != (Feature.TORCH_MODULES,)]
    for model in dict.fromkeys([*models, bench.model(*plainer)]):
        rig = bench.rig(model, **limits)
        judge(rig, _traffic(rig))


def settings(bench: Bench) -> None:
    """Such batches in each other dtype, each KV cache dtype, and without graphs."""
    capabilities, limits = bench.subject.capabilities(), bench.long_limits()
    variants: list[dict[str, Any]] = []
    for dtype, kv_dtype in zip_longest(capabilities.dtypes[1:], capabilities.kv_cache_dtypes):
        # Each KV cache dtype meets another dtype than its own, where the platform takes that.
        variant = {"dtype": dtype or capabilities.dtypes[0], "kv_cache_dtype": kv_dtype}
        if bench.subject.refusal(bench.shapes.model, **variant):
            variants += [variant | {key: None} for key in variant]
        else:
            variants.append(variant)
    if capabilities.buckets:
        variants.append({"enforce_eager": True})
    ran = False
    for variant in variants:
        parts = _plain_and_with_all_options(bench, **limits, **variant)
        for model in bench.models(parts, **limits, **variant):
            with noting(f"That is with {variant}."):
                rig, ran = bench.rig(model, **limits, **variant), True
                tolerance = _CACHE_TOLERANCE.get(variant.get("kv_cache_dtype", ""), 0)
                judge(rig, _traffic(rig), least_tolerance=tolerance)
    if not ran:
        raise Skipped("the platform has no other dtype, KV cache dtype or mode")


def _options(bench: Bench) -> dict[str, dict[str, Any]]:
    return {
        "6 heads on 2 KV heads": {"heads": 6, "kv_heads": 2},
        "a window": {"window": bench.subject.capabilities().block_size + 3},
        "softcap 1.5": {"softcap": 1.5},
        "scale 0.3": {"scale": 0.3},
        "heads of 80": {"head_size": 80},
        "sinks": {"sinks": True},
    }


def _plain_and_with_all_options(bench: Bench, **settings: Any) -> list[Part]:
    """The second layer has as many as the platform takes at once."""
    taken: dict[str, Any] = {}
    for option in _options(bench).values():
        if bench.models([_attention(bench, "", taken | option)], **settings):
            taken |= option
    return [_attention(bench, "the full context", {}), _attention(bench, f"with {taken}", taken)]


def _attention(bench: Bench, name: str, options: dict[str, Any]) -> Part:
    return attention_part(name, bench.shapes.layer(**{"heads": 2, "kv_heads": 2} | options))


def _traffic(rig: Rig) -> list[Text]:
    """Chunks, a shared prefix, drafts and overlap, with NaN wherever the cache is stale."""
    size, spec, capabilities = rig.block_size, rig.model.spec, rig.config.capabilities
    long, short = rig.text(2 * size + 12), rig.text(9)
    if Feature.ROPE_POSITIONS in spec.requires:
        short.rope_offset = feature_parts.ROPE_OFFSET
    if Feature.BIDIRECTIONAL_ATTENTION in spec.requires:
        long.extras.add_span(size + 1, 2 * size + 4)
    spoiled = Text([POISON] * size, short.blocks, group_blocks=short.group_blocks, slot=short.slot)
    rig.run_unread({spoiled: size})
    rig.run({long: size - 1, short: 2})
    rig.run({short: 3, long: size})
    child = fork(rig, long, 8)
    long.next_slot = rig.take_slot()
    poison_scratch(rig)
    rig.run({child: size + 3, short: 4, long: 2 * size + 7})
    texts = [long, child, short]
    if capabilities.speculation and not spec.states:
        guess_and_reject(rig, texts, accepted=1)
    rig.run({text: len(text.tokens) - 3 for text in texts})
    poison_scratch(rig)
    rig.run({text: len(text.tokens) - 2 for text in reversed(texts)})
    if Feature.OVERLAP in capabilities.features:
        carry_last_tokens(rig, texts)
    rig.generate(texts, decodes=1)
    return texts
