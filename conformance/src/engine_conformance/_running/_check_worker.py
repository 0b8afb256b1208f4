"""Checks of what a platform declares, of its worker's life, and of each op and shape."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from engine.contract import EngineError
from engine_conformance._running._batches import Chunk, sampling_of
from engine_conformance._running._bench import Bench
from engine_conformance._running._extra_parts import embeddings, lora_targets
from engine_conformance._running._feature_parts import one_of_each
from engine_conformance._running._judging import exercise, judge
from engine_conformance._running._parts import parts_of
from engine_conformance._running._primitive_parts import PRIMITIVES
from engine_conformance._running._subject import FINEST_FIRST
from engine_conformance._running._synthetic import POISON, Part, Synthetic
from engine_conformance._running._verdicts import Failed, Skipped, noting, require
from engine_conformance._values import capability_faults, probe_faults


def capabilities(bench: Bench) -> None:
    subject = bench.subject
    asked = subject.asked(**subject.limits())
    found = subject.capabilities(**subject.limits())
    faults = [*probe_faults(subject.probe), *capability_faults(found, asked)]
    if found != subject.capabilities(**subject.limits()):
        faults.append("capabilities changes its answer between calls")
    require(not faults, "values as engine.contract describes them", "\n".join(faults))


def takes_usual_shapes(bench: Bench) -> None:
    if refused := bench.subject.refused_shapes:
        shapes = bench.shapes
        raise Skipped(
            f"the platform refuses {'; '.join(refused)}. The other checks use heads of "
            f"{shapes.head_size}, widths in multiples of {shapes.multiple} and vocabularies in "
            f"multiples of {shapes.vocab_multiple}"
        )


def plain_model(bench: Bench) -> Synthetic:
    return bench.model(*parts_of(bench.shapes, "attention.causal"))


def runs(bench: Bench) -> None:
    rig = bench.rig(plain_model(bench))
    rig.generate([rig.text(3)], decodes=1)


def closes(bench: Bench) -> None:
    rig = bench.rig(plain_model(bench))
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


def gives_logits(bench: Bench) -> None:
    """All other checks read their results in this way."""
    try:
        parts_are_right(bench, "worker.logits")
    except Failed as failure:
        rig = bench.rig(bench.model(*parts_of(bench.shapes, "worker.logits")))
        text, sampling = rig.text(2), sampling_of([{}])
        wrong = []
        for token in range(POISON + 1, POISON + 9):
            text.tokens[0], text.done = token, 0
            (chosen,) = rig.result(rig.submit([Chunk(text, 1)], sampling), sampling).token_ids
            wrong.append(chosen != rig.model.expected([token])[0].argmax())
        if any(wrong):
            raise
        found = f"the greedy tokens are right, so look at the logprobs first:\n{failure.found}"
        raise Failed(failure.expected, found, bench.place("sampler.sample")) from None


def parts_are_right(bench: Bench, check: str) -> None:
    parts = parts_of(bench.shapes, check)
    for part in parts:
        for feature in part.requires:
            bench.need(feature)
        bench.subject.capabilities(bench.model(part).spec)
    try:
        for rig, texts in bench.exercised(parts_of(bench.shapes), parts):
            judge(rig, texts, parts)
    except Failed as failure:
        if _right_alone(bench, parts):
            failure.found += "\nOne sequence alone is right, so look at how a batch is taken apart."
        raise


def experts(bench: Bench) -> None:
    """Also without the shared model's torch code, for which a platform may drop its graphs."""
    parts_are_right(bench, "feature.experts")
    for model in bench.models(parts_of(bench.shapes, "feature.experts")):
        if bench.subject.capabilities(model.spec).buckets:
            with noting("That is in a model without torch code, which runs in buckets."):
                rig = bench.rig(model)
                judge(rig, exercise(rig))


def _right_alone(bench: Bench, parts: list[Part]) -> bool:
    with suppress(Exception):
        rig = bench.rig(bench.model(*parts))
        judge(rig, exercise(rig, batched=False))
        return True
    return False


def other_dtypes(bench: Bench) -> None:
    others = bench.subject.capabilities().dtypes[1:]
    if not others:
        raise Skipped("the platform has one dtype, in which all other checks run")
    for dtype in others:
        models = bench.models(parts_of(bench.shapes), dtype=dtype)
        require(models, f"{dtype} runs, as it is declared", "`capabilities` refuses every model")
        newer = [*PRIMITIVES, *one_of_each(bench.shapes)]
        newer += [embeddings(bench.shapes), lora_targets(bench.shapes)[0]]
        for model in [*models, *bench.models(newer, dtype=dtype)]:
            rig = bench.rig(model, dtype=dtype)
            judge(rig, exercise(rig))


def stored_dtypes(bench: Bench) -> None:
    """Each precision of a checkpoint, in the dtype that the platform chooses for it."""
    checks = "ops.embedding", "ops.linear", "ops.rms-norm", "ops.layer-norm", "feature.experts"
    experts, latent, sinks, conv, _, scan = one_of_each(bench.shapes)
    parts = [*parts_of(bench.shapes, *checks), experts, latent, sinks, conv, scan]
    refused = []
    for stored in reversed(FINEST_FIRST):
        # Few checkpoints have float32, which all other checks use. Here it is transposed too.
        for model in bench.models(parts[:2] if stored == "float32" else parts):
            checkpoint = replace(model, stored=stored)
            if reason := bench.subject.refusal(checkpoint.spec):
                refused.append(f"{stored} ({reason})")
                continue
            with noting(f"The weights are stored in {stored}, and some are not contiguous."):
                rig = bench.rig(checkpoint)
                judge(rig, exercise(rig))
            require(
                all(read.allclose(copy, 0, 0, True) for read, copy in checkpoint.handed_out),
                "what `Weight.read` returns is not written to",
                f"a weight that is stored in {stored} was changed",
            )
    if refused:
        raise Skipped(f"the platform refuses weights that are stored in {'; '.join(refused)}")


def eager(bench: Bench) -> None:
    rig = bench.rig(plain_model(bench), enforce_eager=True)
    judge(rig, exercise(rig))


def unpatched(bench: Bench) -> None:
    runs(bench)
    bench.close()
    bench.snapshot.verify(bench.subject)
