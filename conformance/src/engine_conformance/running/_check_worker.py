"""Checks of what a platform declares, of its worker's life, and of each op and shape."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from engine.contract import EngineError, Feature, Unsupported
from engine_conformance.running._bench import Bench, exercise, judge
from engine_conformance.running._parts import PARTS, PLAIN
from engine_conformance.running._subject import FINEST_FIRST
from engine_conformance.running._synthetic import Part, Synthetic
from engine_conformance.running._verdicts import Failed, Skipped, require

_EVERY_PART = [part for parts in PARTS.values() for part in parts]


def capabilities(bench: Bench) -> None:
    subject = bench.subject
    require(subject.probe.devices, "a probe that is ready lists a device", subject.probe)
    found = subject.capabilities(**subject.limits())
    longest = max((bucket.context_len for bucket in found.buckets), default=0)
    for holds, expected in (
        (found == subject.capabilities(**subject.limits()), "the same answer each time"),
        (found.dtypes and set(found.dtypes) <= set(FINEST_FIRST), f"dtypes from {FINEST_FIRST}"),
        (isinstance(found.block_size, int) and found.block_size > 0, "a block size above 0"),
        (all(isinstance(feature, Feature) for feature in found.features), "members of Feature"),
        (set(found.quantizations) <= {"int8", "int4"}, "quantizations from int8 and int4"),
        (
            set(found.kv_cache_dtypes) <= {"int8", *FINEST_FIRST},
            "KV dtypes that are int8 or a DType",
        ),
        (len(found.environments) <= 1, "no more environments than ranks"),
        (
            all(
                0 < b.sequences <= b.logit_rows and 0 < b.query_len <= b.context_len
                for b in found.buckets
            ),
            "buckets with logit_rows >= sequences and context_len >= query_len",
        ),
        (
            not found.static_shapes or longest >= subject.limits()["max_model_len"],
            "with static shapes, a bucket that holds max_model_len",
        ),
    ):
        require(holds, expected, found)


def runs(bench: Bench) -> None:
    try:
        rig = bench.rig(Synthetic((PLAIN,)))
    except Unsupported as error:
        raise Failed("a model with plain attention starts", f"Unsupported: {error}") from error
    rig.generate([rig.text(3)], decodes=1)


def closes(bench: Bench) -> None:
    rig = bench.rig(Synthetic((PLAIN,)))
    rig.worker.close()
    bench.close()
    bench.unstarted(rig.model).worker.close()

    def fail(ops: Any) -> NoReturn:
        raise EngineError("The weights cannot be read.")

    worker = bench.unstarted(rig.model).worker
    with suppress(EngineError):
        worker.load(replace(rig.model.source(fail), fingerprint="unreadable"))
    worker.close()
    worker.close()


def parts_are_right(bench: Bench, parts: tuple[Part, ...]) -> None:
    for part in parts:
        if part.requires:
            bench.need(part.requires)
        bench.subject.capabilities(Synthetic((part,)).spec)
    if bench.survey is None and not bench.careful:
        bench.careful = True
        # An error or a NaN spoils all columns. Alone, only the part that causes it fails.
        with suppress(Exception):
            rig = bench.rig(bench.models(_EVERY_PART)[0])
            texts = exercise(rig)
            if all(np.isfinite(row).all() for text in texts for row in text.logits.values()):
                bench.survey = rig, texts
    if bench.survey and set(parts) <= set(bench.survey[0].model.parts):
        judge(*bench.survey, parts)
    else:
        rig = bench.rig(Synthetic(parts))
        judge(rig, exercise(rig), parts)


def other_dtypes(bench: Bench) -> None:
    others = bench.subject.capabilities().dtypes[1:]
    if not others:
        raise Skipped("the platform has one dtype, in which all other checks run")
    for dtype in others:
        models = bench.models(_EVERY_PART, dtype=dtype)
        require(models, f"{dtype} runs, as it is declared", "`capabilities` refuses every model")
        for model in models:
            rig = bench.rig(model, dtype=dtype)
            judge(rig, exercise(rig))


def eager(bench: Bench) -> None:
    rig = bench.rig(Synthetic((PLAIN,)), enforce_eager=True)
    judge(rig, exercise(rig))


def unpatched(bench: Bench) -> None:
    runs(bench)
    bench.close()
    bench.snapshot.verify(bench.subject)
