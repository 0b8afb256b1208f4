"""Fair admission, and work that must not grow with the queue, the context or the output."""

import sys

import numpy as np
import pytest

from engine.contract import Feature, StepResult
from engine.scheduling.sequence import Sequence

from support.scheduling import add, complete, make_scheduler, steps_until_done


def lines_run(work):
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("long_prompts", [1, 3])
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_short_request_does_not_wait_for_long_prompts(long_prompts, hybrid):
    scheduler = make_scheduler(budget=512, hybrid=hybrid)
    long = [add(scheduler, [n] * 32_000, client=n)[0] for n in range(1, 1 + long_prompts)]
    complete(scheduler, scheduler.schedule())
    short = add(scheduler, [9] * 20, max_tokens=5, client="short")
    assert steps_until_done(scheduler, short) <= 5 + long_prompts
    # Every step is still full.
    assert steps_until_done(scheduler, long) <= long_prompts * 32_000 // 512 + 3 * hybrid


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("length", [33, 40])
def test_a_choice_that_waits_for_its_prefix_holds_up_no_other_prompt(mixed, length):
    scheduler = make_scheduler(mixed_batches=mixed)
    pairs = [add(scheduler, [token] * length, n=2) for token in range(1, 129)]
    assert steps_until_done(scheduler, [s for pair in pairs for s in pair]) == 2
    assert {(first.cached_tokens, second.cached_tokens) for first, second in pairs} == {(0, 32)}


def test_prompts_of_one_token_do_not_cut_an_unmixed_step_short():
    scheduler = make_scheduler(mixed_batches=False)
    sequences = [add(scheduler, [token] * (1 + token % 2))[0] for token in range(1, 65)]
    assert steps_until_done(scheduler, sequences) == 2


@pytest.mark.parametrize("features", [frozenset(), frozenset({Feature.OVERLAP})])
@pytest.mark.parametrize("lack", [{"max_num_seqs": 32}, {"blocks": 65}])
def test_a_small_request_does_not_wait_for_a_large_one(lack, features):
    scheduler = make_scheduler(**lack, features=features)
    large = add(scheduler, [1] * 4, n=512, max_tokens=100, client="large")
    complete(scheduler, scheduler.schedule())
    assert steps_until_done(scheduler, add(scheduler, [2] * 4, max_tokens=40, client="small")) < 48
    steps_until_done(scheduler, large)
    assert {len(sequence.output) for sequence in large} == {100}


def test_clients_share_the_batch_and_none_within_its_share_is_preempted():
    scheduler = make_scheduler(max_num_seqs=32)
    for client in range(8):
        add(scheduler, [1], n=64, max_tokens=9, client=client)
    complete(scheduler, scheduler.schedule())
    assert sorted(sequence.client for sequence in scheduler.running) == sorted([*range(8)] * 4)
    assert steps_until_done(scheduler, add(scheduler, [2], client="late")) == 9
    assert scheduler.preemptions == 0


def test_a_lower_priority_value_is_admitted_first_whoever_sent_it():
    scheduler, order = make_scheduler(max_num_seqs=1), []
    for token, priority in enumerate([5, -2, 5, 0, -2], 1):
        add(scheduler, [token], client=token % 2, priority=priority)
    while step := scheduler.schedule():
        order += step.batch.token_ids.tolist()
        complete(scheduler, step)
    assert order == [2, 5, 4, 1, 3]


@pytest.mark.parametrize("features", [frozenset(), frozenset({Feature.OVERLAP})])
@pytest.mark.parametrize("lack", [{"max_num_seqs": 3}, {"blocks": 7}])
def test_an_urgent_request_takes_the_place_of_the_least_urgent(lack, features):
    scheduler = make_scheduler(**lack, features=features)
    others = [add(scheduler, [p] * 17, max_tokens=14, client=p, priority=p)[0] for p in (2, 3, 1)]
    complete(scheduler, scheduler.schedule())
    late = add(scheduler, [9] * 17, client="late", priority=3)
    assert steps_until_done(scheduler, add(scheduler, [8] * 17, max_tokens=4, client="urgent")) < 8
    assert scheduler.preemptions == 1 and not late[0].output
    assert len(others[1].output) < len(others[0].output) == len(others[2].output)
    steps_until_done(scheduler, others + late)
    assert {len(sequence.output) for sequence in others} == {14}


def test_a_penalty_holds_up_only_the_sampling_that_needs_the_last_token():
    scheduler = make_scheduler(features=frozenset({Feature.OVERLAP}))
    add(scheduler, [3], max_tokens=9)
    add(scheduler, [4], max_tokens=2, repetition_penalty=2)
    first, second = scheduler.schedule(), scheduler.schedule()
    assert first.sampling and second.sampling is None
    assert second.batch.carried_rows.tolist() == [0, 1]
    scheduler.update(first, StepResult(token_ids=np.int32([7, 8])))
    (change,) = scheduler.late_sampling(second).adjustments
    assert (change.row, change.repeated_ids.tolist()) == (1, [4, 8])
    assert scheduler.schedule().sampling


def test_hanging_up_does_not_search_the_queue(monkeypatch):
    scheduler, compared = make_scheduler(), []
    sequences = add(scheduler, [1], n=500)
    monkeypatch.setattr(Sequence, "__eq__", lambda a, b: compared.append(1) or a is b)
    for sequence in reversed(sequences):
        scheduler.finish(sequence)
    assert not scheduler.waiting and len(compared) < 500


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_step_costs_the_same_late_in_a_long_context_and_beside_one_that_waits(hybrid):
    def cost(prompt_len, generated):
        scheduler = make_scheduler(blocks=(prompt_len + generated) // 16 + 4, hybrid=hybrid)
        params = {"frequency_penalty": 1, "repetition_penalty": 2, "logit_bias": {5: 1}}
        add(scheduler, [1] * prompt_len, max_tokens=5000, **params)
        add(scheduler, [1] * prompt_len + [2] * 5000)
        for _ in range(generated):
            complete(scheduler, scheduler.schedule())
        return lines_run(lambda: complete(scheduler, scheduler.schedule()))

    assert cost(16_000, 1604) == cost(16, 20)


def test_penalties_bias_and_min_tokens_add_up():
    scheduler = make_scheduler()
    params = {"frequency_penalty": 0.5, "presence_penalty": 1, "repetition_penalty": 2}
    add(scheduler, [3, 3, 4], max_tokens=9, min_tokens=4, logit_bias={7: 5, 0: 1}, **params)
    changes = []
    for token in (7, 4, 7, 8, 8):
        step = scheduler.schedule()
        changes += step.sampling.adjustments
        scheduler.update(step, StepResult(token_ids=np.int32([token])))
    biases = [dict(zip(change.bias_ids, change.bias, strict=True)) for change in changes]
    assert biases[0] == {7: 5, 0: -np.inf}
    assert biases[3] == {7: 3, 0: -np.inf, 4: -1.5}
    assert biases[4] == {7: 3, 0: 1, 4: -1.5, 8: -1.5}
    assert sorted(changes[4].repeated_ids) == [3, 4, 7, 8]
