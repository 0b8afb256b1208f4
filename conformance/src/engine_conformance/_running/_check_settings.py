"""Checks of settings that change what is computed: quantization, and the compile cache's key."""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from engine.contract import EngineError
from engine_conformance._running._bench import Bench
from engine_conformance._running._feature_parts import EXPERTS
from engine_conformance._running._judging import TOLERANCE, exercise, judge
from engine_conformance._running._parts import parts_of
from engine_conformance._running._reference import Array
from engine_conformance._running._subject import FINEST_FIRST
from engine_conformance._running._synthetic import Part, Synthetic, attention_part
from engine_conformance._running._verdicts import Skipped, require

# Root mean square errors, as a share of the values'. Rounding alone gives about a third of each.
_ERROR = {"int8": 0.04, "int4": 0.3, "fp8_e4m3": 0.1, "fp8_e5m2": 0.2, **TOLERANCE}
_NOISE = 2e-5


def quantizations(bench: Bench) -> None:
    parts = [*parts_of(bench.shapes, "ops.linear", "ops.embedding"), EXPERTS[1]]
    _near_and_different(bench, parts, "quantization")


def kv_cache_dtypes(bench: Bench) -> None:
    _near_and_different(bench, parts_of(bench.shapes, "attention.causal"), "kv_cache_dtype")


def compile_cache(bench: Bench) -> None:
    """Each start shares its cache with all before it, and differs from the last in one thing."""
    subject, cache_dir = bench.subject, Path(tempfile.mkdtemp(dir=bench.folder))
    dtypes, capabilities = subject.dtypes(), subject.capabilities()
    settings: dict[str, Any] = {"model": _cached_model(bench), "dtype": dtypes[-1]}
    # Coarse artifacts come first: a finer one in their place would still be right.
    rounded: list[dict[str, Any]] = [{"quantization": q} for q in capabilities.quantizations[-1:]]
    rounded += [{"kv_cache_dtype": kv} for kv in capabilities.kv_cache_dtypes if kv != dtypes[0]]
    for setting in rounded:
        bench.rig(settings["model"], dtype=dtypes[0], cache_dir=cache_dir, **setting)
    for name, change in _changes(bench, cache_dir):
        settings |= change
        bench.close()
        rig = bench.rig(**settings, cache_dir=cache_dir)
        texts = exercise(rig)
        rig.free_blocks()
        if "max_model_len" in change or "num_blocks" in change:
            length = rig.config.max_model_len
            blocks = range(rig.num_blocks - 1, 0, -1)
            texts.append(rig.text(length, list(blocks)))
            rig.generate(texts[-1:], decodes=1)
        judge(rig, texts, setting=f", {name}")
    for key, option in subject.platform.options.items():
        for choice in sorted(set(option.choices) - {subject.options[key]}):
            options = {**subject.options, key: choice}
            try:
                rig = bench.rig(**settings, cache_dir=cache_dir, options=options)
            except EngineError:  # The choice may need other hardware.
                continue
            judge(rig, exercise(rig), setting=f", once the option {key} is {choice}")


def _changes(bench: Bench, cache_dir: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    limits, dtypes = bench.subject.limits(), bench.subject.dtypes()
    yield "at the first start", {}
    keeps_files = any(path.is_file() for path in cache_dir.rglob("*"))
    if keeps_files and len(dtypes) > 1:
        yield "once the dtype changes", {"dtype": dtypes[0]}
    yield "once the weights change", {"model": _cached_model(bench, seed=1)}
    if not keeps_files:
        return
    yield "at a second start", {}
    yield "once a layer changes", {"model": _cached_model(bench, seed=1, scale=0.3)}
    per_request = -(-limits["max_model_len"] // bench.subject.capabilities().block_size)
    yield "once the cache grows", {"num_blocks": 4 * per_request + 1}
    longer = bench.subject.limits(max_model_len=2 * limits["max_model_len"])
    yield "once max_model_len grows", {"max_model_len": longer["max_model_len"]}
    smaller = bench.subject.limits(max_num_seqs=1, max_num_batched_tokens=32)
    yield "once the batches shrink", {k: v for k, v in smaller.items() if k != "max_model_len"}


def _cached_model(bench: Bench, seed: int = 0, **layer: Any) -> Synthetic:
    attention = attention_part("attention", bench.shapes.layer(2, 2, **layer))
    return bench.model(attention, *parts_of(bench.shapes, "ops.linear"), seed=seed)


def _near_and_different(bench: Bench, parts: list[Part], key: str) -> None:
    if not getattr(bench.subject.capabilities(), f"{key}s"):
        raise Skipped(f"the platform declares no {key}s")
    ran = False
    for dtype in bench.subject.dtypes():
        plain = cache(partial(_logits, bench, dtype=dtype))
        for value in getattr(bench.subject.capabilities(dtype=dtype), f"{key}s"):
            for model in bench.models(parts, dtype=dtype, **{key: value}):
                found, expected = _logits(bench, model, dtype=dtype, **{key: value})
                _is_near(
                    model,
                    found,
                    expected,
                    max(_ERROR[value], _ERROR[dtype]),
                    f"{key} {value} in {dtype}",
                )
                ran = True
                # The values of one 16-bit type may all fit the other.
                if value not in FINEST_FIRST or dtype == "float32" != value:
                    require(
                        _distance(found, plain(model)[0]) > _NOISE,
                        f"{key} {value} rounds, and so changes the result a little",
                        "the same result as without it",
                    )
    if not ran:
        raise Skipped(f"the platform refuses each {key} for the kit's model")


def _is_near(model: Synthetic, found: Array, expected: Array, error: float, setting: str) -> None:
    for part in model.named:
        columns = model.columns[part.name]
        limit = error * (2 if part in EXPERTS else 1)  # Experts have two products in a row.
        distance = _distance(found[:, columns], expected[:, columns])
        require(
            distance <= limit,
            f"with {setting}, an error of {limit:.1%} at most",
            f"{part.name}: {distance:.1%}",
        )


def _logits(bench: Bench, model: Synthetic, **settings: Any) -> tuple[Array, Array]:
    """The worker's and the reference's, at the last positions, which any buckets give."""
    bench.close()
    rig = bench.rig(model, **settings)
    texts = exercise(rig)
    found = [text.logits[len(text.tokens) - back] for text in texts for back in range(4, 0, -1)]
    return np.stack(found), np.concatenate([model.expected(text.tokens)[-4:] for text in texts])


def _distance(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
