"""A request that fails, fails alone. An engine that fails tells every request."""

import gc
import math
import threading
import tracemalloc
import weakref
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue

import pytest

from engine import LLM, EngineDeadError, EngineError, RequestError, SamplingParams
from engine.runtime.clients.blocking import updates
from engine.sdk import Sampler, TorchOps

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
    assert loop.scheduler.cache.usage == 0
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


def test_a_workers_traceback_goes_to_the_log_and_not_to_clients(tiny_model, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError('In the worker process:\n  File "/srv/secret.py", line 1')

    with LLM(tiny_model, platform="cpu") as llm:
        monkeypatch.setattr(Sampler, "sample", fail)
        for _ in range(2):
            with pytest.raises(EngineDeadError) as caught:
                llm.generate("a", PARAMS)
            assert str(caught.value) == "The engine has failed with RuntimeError. See the log."
    assert "/srv/secret.py" in caplog.text


@pytest.mark.parametrize(
    ("fields", "checks"),
    [
        ({"temperature": 0}, True),
        ({"top_p": 0.9}, True),
        ({"prompt_logprobs": 0, "max_tokens": 0}, True),
        ({"logprobs": 0}, False),
    ],
)
def test_nan_logits_fail_their_request_alone(tiny_llm, monkeypatch, fields, checks):
    intake, loop, heard = tiny_llm._engine.intake, tiny_llm._engine.loop, SimpleQueue()
    expected = [output.token_ids for output in tiny_llm.generate("good", PARAMS)[0].outputs]
    embedding, sample = TorchOps.embedding, Sampler.sample

    def overflowing(self, ids, matrix):
        return embedding(self, ids, matrix).masked_fill((ids == 259)[:, None], math.nan)

    def as_in_release_1_0(*arguments):
        (future := Future()).set_result(replace(sample(*arguments).result(), finite=None))
        return future

    monkeypatch.setattr(TorchOps, "embedding", overflowing)
    if not checks:
        monkeypatch.setattr(Sampler, "sample", as_in_release_1_0)
    bad = intake.request([5, 259, 6], SamplingParams(**fields))
    loop.submit([bad], lambda _, update: heard.put(update))
    assert [o.token_ids for o in tiny_llm.generate("good", PARAMS)[0].outputs] == expected
    assert "overflow in float16" in str(heard.get(timeout=60)) and heard.empty()
    assert loop.scheduler.cache.usage == 0


def allocated_by(work):
    tracemalloc.start()
    try:
        _kept = work()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_choices_share_their_prompt_and_prompts_their_parameters(tiny_llm):
    intake = tiny_llm._engine.intake
    params = SamplingParams(n=64, repetition_penalty=1.1)
    short, long = (allocated_by(lambda n=n: intake.request([7] * n, params)) for n in (5, 500))
    assert long - short < 20_000
    first, second = intake.requests(["a", "b"], params)
    assert first.params is second.params


@pytest.mark.parametrize(("streamed", "most_bytes_a_token"), [(True, 150), (False, 450)])
def test_logprobs_take_little_memory_while_a_request_runs(tiny_llm, streamed, most_bytes_a_token):
    params = SamplingParams(n=8, max_tokens=100, ignore_eos=True, logprobs=20)
    request, ended = tiny_llm._engine.intake.request("a", params), SimpleQueue()
    for token_id in range(260):
        request.tokenizer.token_bytes(token_id)
    for choice in request.choices:
        choice.streamed = streamed

    def run():
        tiny_llm._engine.loop.submit([request], lambda _, new: new.finish_reason and ended.put(1))
        return [ended.get(timeout=60) for _ in request.choices]

    assert allocated_by(run) < 800 * most_bytes_a_token


def test_a_text_far_past_the_context_is_not_tokenized_whole(tiny_llm, monkeypatch):
    intake, sizes = tiny_llm._engine.intake, []
    encode = intake.tokenizer.encode
    monkeypatch.setattr(intake, "max_model_len", 131072)
    monkeypatch.setattr(intake.tokenizer, "context_len", 131072)
    monkeypatch.setattr(
        intake.tokenizer, "encode", lambda text, add: sizes.append(len(text)) or encode(text, add)
    )
    with pytest.raises(RequestError, match="maximum context length"):
        intake.request("word " * 1_600_000, PARAMS)
    assert sum(sizes) < 200_000 and max(sizes) < 40_000


def test_a_dead_loop_keeps_no_request_that_is_aborted(tiny_model):
    with LLM(tiny_model, platform="cpu") as llm:
        intake, loop = llm._engine.intake, llm._engine.loop
    request = intake.request("text", PARAMS)
    loop.abort([request])
    kept = weakref.ref(request)
    del request
    gc.collect()
    assert kept() is None
