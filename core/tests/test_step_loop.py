"""A request that fails, fails alone."""

from queue import SimpleQueue

import pytest

from engine import EngineError, RequestError, SamplingParams
from engine.runtime.blocking import updates

PARAMS = SamplingParams(n=2, seed=1, max_tokens=12, ignore_eos=True)


@pytest.mark.parametrize("culprit", ["choice", "listener"])
@pytest.mark.parametrize(
    ("error", "told"), [(KeyError("text"), EngineError), (RequestError("no"), RequestError)]
)
def test_a_failure_ends_one_request_with_one_error(tiny_llm, culprit, error, told):
    intake, loop = tiny_llm._engine.intake, tiny_llm._engine.loop
    expected = [output.token_ids for output in tiny_llm.generate("good", PARAMS)[0].outputs]
    bad, good, heard = intake.request("bad", PARAMS), intake.request("good", PARAMS), SimpleQueue()

    def fail(*_):
        raise error

    def listener(request, update):
        if request is bad and not isinstance(update, EngineError):
            fail()
        heard.put((request, update))

    if culprit == "choice":
        bad.choices[0].advance = fail
    loop.submit([bad, good], listener)
    errors, unfinished = [], 2
    while unfinished:
        request, update = heard.get(timeout=120)
        if request is bad:
            errors.append(type(update))
        else:
            unfinished -= update.finish_reason is not None

    assert errors == [told]
    assert [output.token_ids for output in good.output.outputs] == expected
    assert loop.scheduler.pool.free == loop.scheduler.pool.capacity
    assert list(updates(loop, [intake.request("next", PARAMS)]))
