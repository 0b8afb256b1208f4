"""Checks of what a platform declares, of its worker's life, and of each op and shape."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from engine.contract import EngineError
from engine_conformance._running._bench import Bench
from engine_conformance._running._feature_parts import IN_EVERY_DTYPE
from engine_conformance._running._judging import exercise, judge
from engine_conformance._running._parts import PARTS, PLAIN
from engine_conformance._running._synthetic import Part, Synthetic
from engine_conformance._running._verdicts import Skipped, require
from engine_conformance._values import capability_faults, probe_faults

_EVERY_PART = [part for parts in PARTS.values() for part in parts]


def capabilities(bench: Bench) -> None:
    subject = bench.subject
    asked = subject.asked(**subject.limits())
    found = subject.capabilities(**subject.limits())
    faults = [*probe_faults(subject.probe), *capability_faults(found, asked)]
    if found != subject.capabilities(**subject.limits()):
        faults.append("capabilities changes its answer between calls")
    require(not faults, "values as engine.contract describes them", "\n".join(faults))


def runs(bench: Bench) -> None:
    rig = bench.rig(Synthetic((PLAIN,)))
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
        for feature in part.requires:
            bench.need(feature)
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
        declared = bench.subject.capabilities().features
        newer = [part for part in IN_EVERY_DTYPE if declared.issuperset(part.requires)]
        for model in [*models, *bench.models(newer, dtype=dtype)]:
            rig = bench.rig(model, dtype=dtype)
            judge(rig, exercise(rig))


def eager(bench: Bench) -> None:
    rig = bench.rig(Synthetic((PLAIN,)), enforce_eager=True)
    judge(rig, exercise(rig))


def unpatched(bench: Bench) -> None:
    runs(bench)
    bench.close()
    bench.snapshot.verify(bench.subject)
