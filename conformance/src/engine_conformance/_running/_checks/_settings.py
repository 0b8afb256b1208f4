"""Checks of stored dtypes, and of the settings that change what is computed."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from engine_conformance._running._assertions import Skipped, failure_note, require
from engine_conformance._running._cases._features import EXPERTS, one_of_each
from engine_conformance._running._cases._lora import lora_targets
from engine_conformance._running._cases._multimodal import embeddings
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._primitives import PRIMITIVES
from engine_conformance._running._cases._synthetic import Case, SyntheticModel
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._comparison import TOLERANCE, assert_correct
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._platform import FINEST_FIRST
from engine_conformance._running._fixtures._scenarios import prefill_and_decode
from engine_conformance._running._reference import Array

# Root mean square errors, as a share of the values'. Rounding alone gives about a third of each.
_ERROR = {"int8": 0.04, "int4": 0.3, "fp8_e4m3": 0.1, "fp8_e5m2": 0.2, **TOLERANCE}
_NOISE = 2e-5


checks = CheckList()


@checks.add(
    "weights.stored-dtypes",
    "weights may be stored in bfloat16 or float16, may be transposed, and are left unchanged",
    suspect="ops.constant",
    fix="Convert what `Weight.read` returns into a copy of your own, or use `Weight.read_numpy`.",
)
def stored_dtypes(harness: Harness) -> None:
    """Each precision of a checkpoint, in the dtype that the platform chooses for it."""
    checks = "ops.embedding", "ops.linear", "ops.rms-norm", "ops.layer-norm", "feature.experts"
    experts, latent, sinks, conv, _, scan = one_of_each(harness.shapes)
    cases = [*cases_of(harness.shapes, *checks), experts, latent, sinks, conv, scan]
    refused = []
    for stored in reversed(FINEST_FIRST):
        # Few checkpoints have float32, which all other checks use. Here it is transposed too.
        for model in harness.models(cases[:2] if stored == "float32" else cases):
            checkpoint = replace(model, stored=stored)
            if reason := harness.under_test.refusal(checkpoint.spec):
                refused.append(f"{stored} ({reason})")
                continue
            with failure_note(f"The weights are stored in {stored}, and some are not contiguous."):
                driver = harness.start(checkpoint)
                assert_correct(driver, prefill_and_decode(driver))
            require(
                all(read.allclose(copy, 0, 0, True) for read, copy in checkpoint.tensors_read),
                "what `Weight.read` returns is not written to",
                f"a weight that is stored in {stored} was changed",
            )
    if refused:
        raise Skipped(f"the platform refuses weights that are stored in {'; '.join(refused)}")


@checks.add(
    "setting.dtypes",
    "every op and shape of attention, in each dtype but the default",
    suspect="platform.create_worker",
    fix="Fix the named case in this dtype, or drop the dtype from `Capabilities.dtypes`.",
)
def other_dtypes(harness: Harness) -> None:
    others = harness.under_test.capabilities().dtypes[1:]
    if not others:
        raise Skipped("the platform has one dtype, in which all other checks run")
    for dtype in others:
        models = harness.models(cases_of(harness.shapes), dtype=dtype)
        require(models, f"{dtype} runs, as it is declared", "`capabilities` refuses every model")
        newer = [*PRIMITIVES, *one_of_each(harness.shapes)]
        newer += [embeddings(harness.shapes), lora_targets(harness.shapes)[0]]
        for model in [*models, *harness.models(newer, dtype=dtype)]:
            driver = harness.start(model, dtype=dtype)
            assert_correct(driver, prefill_and_decode(driver))


@checks.add(
    "setting.enforce-eager",
    "`enforce_eager` gives the right result, unless it is refused",
    suspect="platform.create_compiler",
    fix="Run without graphs, or raise Unsupported in `capabilities`.",
)
def eager(harness: Harness) -> None:
    driver = harness.start(harness.plain_model(), enforce_eager=True)
    assert_correct(driver, prefill_and_decode(driver))


@checks.add(
    "setting.quantization",
    "each declared quantization is near the reference in each dtype, and does round",
    suspect="ops.matrix",
    fix="Apply `Config.quantization` in `Ops.matrix`, or do not declare it.",
)
def quantizations(harness: Harness) -> None:
    cases = [*cases_of(harness.shapes, "ops.linear", "ops.embedding"), EXPERTS[1]]
    _near_and_different(harness, cases, "quantization")


@checks.add(
    "setting.kv-cache-dtype",
    "each declared KV cache dtype is near the reference in each dtype, and does round",
    suspect="attention.allocate",
    fix="Store the cache as `Config.kv_cache_dtype` says, or do not declare it.",
)
def kv_cache_dtypes(harness: Harness) -> None:
    _near_and_different(harness, cases_of(harness.shapes, "attention.causal"), "kv_cache_dtype")


def _near_and_different(harness: Harness, cases: list[Case], key: str) -> None:
    if not getattr(harness.under_test.capabilities(), f"{key}s"):
        raise Skipped(f"the platform declares no {key}s")
    ran = False
    for dtype in harness.under_test.dtypes():
        plain = cache(partial(_logits, harness, dtype=dtype))
        for value in getattr(harness.under_test.capabilities(dtype=dtype), f"{key}s"):
            for model in harness.models(cases, dtype=dtype, **{key: value}):
                found, expected = _logits(harness, model, dtype=dtype, **{key: value})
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


def _is_near(
    model: SyntheticModel, found: Array, expected: Array, error: float, setting: str
) -> None:
    for case in model.named:
        columns = model.columns[case.name]
        limit = error * (2 if case in EXPERTS else 1)  # Experts have two products in a row.
        distance = _distance(found[:, columns], expected[:, columns])
        require(
            distance <= limit,
            f"with {setting}, an error of {limit:.1%} at most",
            f"{case.name}: {distance:.1%}",
        )


def _logits(harness: Harness, model: SyntheticModel, **settings: Any) -> tuple[Array, Array]:
    """The worker's and the reference's, at the last positions, which any buckets give."""
    harness.close()
    driver = harness.start(model, **settings)
    seqs = prefill_and_decode(driver)
    found = [seq.logits[len(seq.tokens) - back] for seq in seqs for back in range(4, 0, -1)]
    return np.stack(found), np.concatenate([model.expected(seq.tokens)[-4:] for seq in seqs])


def _distance(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
