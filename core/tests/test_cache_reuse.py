"""Where a model with sliding windows or recurrent state can go on from an earlier request."""

import random
from collections import deque

import pytest

from engine import SamplingParams
from engine.contract import CachePlan, Capabilities, Feature
from engine.scheduling.budget import Limits
from engine.scheduling.cache import CacheManager
from engine.scheduling.prompt import Prompt
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

from support.device import VOCAB, Device

BLOCK, WINDOW, TOKEN_BUDGET = 4, 8, 16
MODELS = {
    "window": (CachePlan(num_blocks=400, group_blocks=(22,)), [None, WINDOW]),
    "window alone": (CachePlan(num_blocks=22), [WINDOW]),
    "state": (CachePlan(num_blocks=400, num_slots=10), [None]),
    "both": (CachePlan(num_blocks=400, group_blocks=(22,), num_slots=10), [None, WINDOW]),
}


class Chat:
    def __init__(self, plan, windows, overlap):
        limits = Limits(max_num_seqs=16, max_num_batched_tokens=TOKEN_BUDGET, max_logit_rows=16)
        features = frozenset([Feature.OVERLAP] if overlap else [])
        capabilities = Capabilities(dtypes=("float32",), block_size=BLOCK, features=features)
        cache = CacheManager(plan, BLOCK, windows, prefix_caching=True)
        self.scheduler = Scheduler(limits, capabilities, cache, vocab_size=VOCAB)
        self.device = Device(limits, capabilities, plan, windows, context=1000)
        self.most_running, self._rng = 0, random.Random(0)

    def text(self, length):
        return self._rng.choices(range(VOCAB), k=length)

    def run(self, *prompts, max_tokens=1):
        common = {"params": SamplingParams(), "stop_ids": set(), "seed": 0}
        sequences = [Sequence(prompt=Prompt(p), max_tokens=max_tokens, **common) for p in prompts]
        scheduler, in_flight = self.scheduler, deque()
        for sequence in sequences:
            scheduler.add(sequence)
        while (step := scheduler.schedule()) or in_flight:
            if step:
                in_flight.append((step, self.device.run(step)))
                self.most_running = max(self.most_running, len(step.chunks))
            else:
                scheduler.update(*in_flight.popleft())
        assert all(len(sequence.output) == max_tokens for sequence in sequences)
        return sequences

    def cached(self, *prompts):
        return [sequence.cached_tokens for sequence in self.run(*prompts)]


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def overlap(request):
    return request.param


@pytest.fixture(params=MODELS)
def chat(request, overlap):
    return Chat(*MODELS[request.param], overlap)


@pytest.mark.parametrize("answer_len", [32, 33, 34, 35])
def test_a_follow_up_goes_on_from_the_answer(chat, answer_len):
    prompt = chat.text(50)
    (first,) = chat.run(prompt, max_tokens=answer_len)
    (cached,) = chat.cached(prompt + first.output + chat.text(20))
    assert 0 < 50 + answer_len - cached <= BLOCK + 1


def test_a_follow_up_without_the_reasoning_goes_on_from_the_prompt(chat):
    history, think = chat.text(50), [0] * 4
    chat.run(history + think, max_tokens=150)
    assert chat.cached(history + [1] * 30)[0] >= 44


def test_a_long_prompt_does_not_evict_where_a_conversation_ended(chat):
    prompt = chat.text(30)
    (first,) = chat.run(prompt, max_tokens=12)
    chat.run(chat.text(400))
    assert chat.cached(prompt + first.output + chat.text(9)) == [40]


@pytest.mark.parametrize("model", ["window", "state", "both"])
def test_a_system_prompt_is_computed_twice_at_most(model, overlap):
    chat = Chat(*MODELS[model], overlap)
    system = chat.text(45)
    cached = chat.cached(*(system + [token] * 100 for token in range(VOCAB)))
    assert cached[2:] == [44] * (VOCAB - 2)


def test_choices_compute_their_prompt_once(chat):
    first, *others = chat.cached(*[chat.text(50)] * 4)
    assert first == 0 and min(others) >= 40


def test_slots_limit_the_running_sequences(overlap):
    chat = Chat(CachePlan(num_blocks=400, num_slots=4), [None], overlap)
    chat.run(*(chat.text(3) for _ in range(8)), max_tokens=20)
    assert (chat.most_running, chat.scheduler.preemptions) == (3, 0)


def test_a_waiting_prompt_takes_the_blocks_that_a_window_has_freed(overlap):
    chat = Chat(CachePlan(num_blocks=400, group_blocks=(11,)), [None, WINDOW], overlap)
    chat.run(chat.text(24), chat.text(24), max_tokens=30)
    assert chat.most_running == 2
