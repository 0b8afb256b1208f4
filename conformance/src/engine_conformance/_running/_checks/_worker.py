"""Checks of what a platform declares, and of its worker's life cycle."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from engine.contract import EngineError
from engine_conformance._running._assertions import Failed, Skipped, require
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import NAN_TOKEN
from engine_conformance._running._checks._ops import check_cases
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Chunk, sampling_of
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._validation import capability_faults, probe_faults

checks = CheckList()


@checks.add(
    "platform.capabilities",
    "the platform loads, and its probe and capabilities hold valid values",
    suspect="platform.capabilities",
    fix="Return what the docstrings of `Probe`, `Capabilities` and `Bucket` describe.",
    blocking=True,
)
def capabilities(harness: Harness) -> None:
    under_test = harness.under_test
    asked = under_test.asked(**under_test.limits())
    found = under_test.capabilities(**under_test.limits())
    faults = [*probe_faults(under_test.probe), *capability_faults(found, asked)]
    if found != under_test.capabilities(**under_test.limits()):
        faults.append("capabilities changes its answer between calls")
    require(not faults, "values as engine.contract describes them", "\n".join(faults))


@checks.add(
    "platform.shapes",
    "the platform takes heads of 128, any hidden size and any size of vocabulary",
    suspect="platform.capabilities",
    fix="Return a `Capabilities`, or raise Unsupported.",
)
def takes_usual_shapes(harness: Harness) -> None:
    if refused := harness.under_test.refused_shapes:
        shapes = harness.shapes
        raise Skipped(
            f"the platform refuses {'; '.join(refused)}. The other checks use heads of "
            f"{shapes.head_size}, widths in multiples of {shapes.multiple} and vocabularies in "
            f"multiples of {shapes.vocab_multiple}"
        )


@checks.add(
    "worker.runs",
    "a worker loads, allocates and steps, and returns the contract's types",
    suspect="worker.load",
    fix="Make each method of `Worker` return what its docstring describes.",
    blocking=True,
)
def runs(harness: Harness) -> None:
    driver = harness.start(harness.plain_model())
    driver.generate([driver.new_seq(3)], decodes=1)


@checks.add(
    "worker.close",
    "`close` may be called twice, before `load`, and after a failed one",
    suspect="worker.close",
    fix="Release only what is held, and forget it afterwards.",
)
def closes(harness: Harness) -> None:
    driver = harness.start(harness.plain_model())
    driver.worker.close()
    harness.close()
    harness.create(driver.model).worker.close()

    def fail(ops: Any) -> NoReturn:
        raise EngineError("The weights cannot be read.")

    worker = harness.create(driver.model).worker
    with suppress(EngineError):
        worker.load(replace(driver.model.source(fail), fingerprint="unreadable"))
    worker.close()
    worker.close()


@checks.add(
    "worker.logits",
    "a table's rows come back as logprobs, which is how all other checks see a result",
    suspect="ops.linear",
    fix="Look at `constant`, `take_rows`, `matrix`, `linear`, `add` and the logprobs of `sample`.",
)
def gives_logits(harness: Harness) -> None:
    """All other checks read their results in this way."""
    try:
        check_cases(harness, "worker.logits")
    except Failed as failure:
        driver = harness.start(harness.model(*cases_of(harness.shapes, "worker.logits")))
        seq, sampling = driver.new_seq(2), sampling_of([{}])
        wrong = []
        for token in range(NAN_TOKEN + 1, NAN_TOKEN + 9):
            seq.tokens[0], seq.done = token, 0
            (chosen,) = driver.result(driver.submit([Chunk(seq, 1)], sampling), sampling).token_ids
            wrong.append(chosen != driver.model.expected([token])[0].argmax())
        if any(wrong):
            raise
        found = f"the greedy tokens are right, so look at the logprobs first:\n{failure.found}"
        raise Failed(failure.expected, found, harness.locate("sampler.sample")) from None
