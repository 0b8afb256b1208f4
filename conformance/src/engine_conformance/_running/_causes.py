"""Keeps one fault from failing every check that happens to run through it."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from engine_conformance._report import CheckResult

_PLAIN = ("attention.causal",)
_PAGED = (*_PLAIN, "attention.grouped-heads", "attention.window")
_BATCHED = (*_PAGED, "attention.batched", "attention.chunked")
_BASICS = ("attention.*", "ops.*", "compiler.buckets")
# For the first pattern that a check matches: the earlier checks whose faults would fail it too.
_RELIES_ON = {
    "platform.*": (),
    "worker.*": (),
    "memory.*": (),
    "ops.rms-norm": _PLAIN,
    "ops.rope": _PLAIN,
    "ops.add-rms-norm": ("ops.rms-norm",),
    "ops.gated-activation": ("ops.activation",),
    "ops.*": (),
    "attention.batched": _PAGED,
    "attention.chunked": _BATCHED,
    # A cache that begins as NaN fails the others first, and only this one says why.
    "attention.stale": ("attention.isolation",),
    "attention.head-size-*": (*_PLAIN, "attention.grouped-heads", "attention.head-size-*"),
    "attention.*": _BATCHED,
    "compiler.buckets": _BATCHED,
    "compiler.warm-up": (),
    "feature.experts": ("ops.gated-activation",),
    "feature.torch-modules": (),
    "feature.tensor-parallel": ("*",),
    "feature.*": (*_BASICS, "feature.primitives"),
    "sampling.*": ("sampling.greedy",),
    "values.*": (*_BASICS, "sampling.*", "setting.dtypes"),
    "size.*": (*_BASICS, "sampling.*", "feature.*", "size.token-ids", "size.context"),
    "pairs.sampling": ("sampling.*",),
    "pairs.*": (*_BASICS, "feature.*", "setting.*", "pairs.*"),
    "generation.*": ("*",),
    "*": (*_BASICS, "feature.*"),
}


def without_consequences(checks: Sequence[CheckResult]) -> tuple[CheckResult, ...]:
    """A check that fails after one that it relies on is reported as skipped.

    It comes after waivers, and a waived check excuses nothing: the tier fails either way.
    """
    failed: dict[str, str] = {}
    results = []
    for check in checks:
        id = check.id.partition(".")[2]
        if check.status == "failed" and id != "waiver":
            if cause := _cause(id, failed):
                reason = f"it fails too, and relies on what {cause} checks. Fix that first."
                results.append(replace(check, findings=(), skipped=reason))
                continue
            failed[id] = check.id
        results.append(check)
    return tuple(results)


def _cause(id: str, failed: dict[str, str]) -> str | None:
    relied = next(relied for pattern, relied in _RELIES_ON.items() if fnmatchcase(id, pattern))
    patterns = ("worker.logits", *relied)
    # What only takes memory or time changes no result.
    changes_results = (own for own in failed if not own.startswith(("memory.", "compiler.warm-up")))
    return next(
        (failed[o] for o in changes_results if any(fnmatchcase(o, p) for p in patterns)), None
    )
