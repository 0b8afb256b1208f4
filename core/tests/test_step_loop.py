"""A request that fails, fails alone. An engine that fails tells every request."""

import threading
from queue import SimpleQueue

import pytest

from engine import LLM, EngineDeadError, EngineError, RequestError, SamplingParams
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


@pytest.mark.parametrize("broken", ["add", "finish"])
def test_a_broken_scheduler_leaves_nobody_waiting(tiny_model, broken):
    entered, queued, heard = threading.Event(), threading.Event(), SimpleQueue()

    def fail(_):
        entered.set()
        queued.wait(60)
        raise KeyError(broken)

    with LLM(tiny_model, platform="cpu") as llm:
        intake, loop = llm._engine.intake, llm._engine.loop
        one = SamplingParams(max_tokens=1)
        *waiting, aborted = requests = [intake.request("text", one) for _ in range(4)]
        setattr(loop.scheduler, broken, fail)
        loop.submit(requests[:2], lambda *told: heard.put(told))
        assert entered.wait(60)
        loop.submit(requests[2:], lambda *told: heard.put(told))
        loop.abort([aborted])
        queued.set()
        told = dict(heard.get(timeout=5) for _ in waiting)
    assert {request: type(told[request]) for request in told} == dict.fromkeys(
        waiting, EngineDeadError
    )


def test_a_truth_value_is_no_token_id(tiny_llm):
    intake = tiny_llm._engine.intake
    for prompt, given in [
        ([5, True], {}),
        ([5], {"stop_token_ids": [True]}),
        ([5], {"logit_bias": {True: 1.0}}),
    ]:
        with pytest.raises(RequestError, match="True"):
            intake.request(prompt, SamplingParams(**given))
