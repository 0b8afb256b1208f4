"""The check that a compile cache never serves the artifact of another configuration."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.contract import EngineError
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import SyntheticModel, attention_case
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._scenarios import prefill_and_decode

checks = CheckList()


@checks.add(
    "compiler.cache",
    "results stay right when weights, dtype, layers, limits or options change between starts",
    suspect="compiler.compile",
    fix="Keep artifacts only in the `cache_dir` that `engine.sdk.compile_cache_dir` gives.",
)
def compile_cache(harness: Harness) -> None:
    """Each start shares its cache with all before it, and differs from the last in one thing."""
    under_test, cache_dir = harness.under_test, Path(tempfile.mkdtemp(dir=harness.folder))
    dtypes, capabilities = under_test.dtypes(), under_test.capabilities()
    settings: dict[str, Any] = {"model": _cached_model(harness), "dtype": dtypes[-1]}
    # Coarse artifacts come first: a finer one in their place would still be right.
    rounded: list[dict[str, Any]] = [{"quantization": q} for q in capabilities.quantizations[-1:]]
    rounded += [{"kv_cache_dtype": kv} for kv in capabilities.kv_cache_dtypes if kv != dtypes[0]]
    for setting in rounded:
        harness.start(settings["model"], dtype=dtypes[0], cache_dir=cache_dir, **setting)
    for name, change in _changes(harness, cache_dir):
        settings |= change
        harness.close()
        driver = harness.start(**settings, cache_dir=cache_dir)
        seqs = prefill_and_decode(driver)
        driver.free_blocks()
        if "max_model_len" in change or "num_blocks" in change:
            length = driver.config.max_model_len
            blocks = range(driver.num_blocks - 1, 0, -1)
            seqs.append(driver.new_seq(length, list(blocks)))
            driver.generate(seqs[-1:], decodes=1)
        assert_correct(driver, seqs, setting=f", {name}")
    for key, option in under_test.platform.options.items():
        for choice in sorted(set(option.choices) - {under_test.options[key]}):
            options = {**under_test.options, key: choice}
            try:
                driver = harness.start(**settings, cache_dir=cache_dir, options=options)
            except EngineError:  # The choice may need other hardware.
                continue
            assert_correct(
                driver, prefill_and_decode(driver), setting=f", once the option {key} is {choice}"
            )


def _changes(harness: Harness, cache_dir: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    limits, dtypes = harness.under_test.limits(), harness.under_test.dtypes()
    yield "at the first start", {}
    keeps_files = any(path.is_file() for path in cache_dir.rglob("*"))
    if keeps_files and len(dtypes) > 1:
        yield "once the dtype changes", {"dtype": dtypes[0]}
    yield "once the weights change", {"model": _cached_model(harness, seed=1)}
    if not keeps_files:
        return
    yield "at a second start", {}
    yield "once a layer changes", {"model": _cached_model(harness, seed=1, scale=0.3)}
    per_request = -(-limits["max_model_len"] // harness.under_test.capabilities().block_size)
    yield "once the cache grows", {"num_blocks": 4 * per_request + 1}
    longer = harness.under_test.limits(max_model_len=2 * limits["max_model_len"])
    yield "once max_model_len grows", {"max_model_len": longer["max_model_len"]}
    smaller = harness.under_test.limits(max_num_seqs=1, max_num_batched_tokens=32)
    yield "once the batches shrink", {k: v for k, v in smaller.items() if k != "max_model_len"}


def _cached_model(harness: Harness, seed: int = 0, **layer: Any) -> SyntheticModel:
    attention = attention_case("attention", harness.shapes.layer(2, 2, **layer))
    return harness.model(attention, *cases_of(harness.shapes, "ops.linear"), seed=seed)
