"""Which replica a request goes to, with loops that only note what they get."""

import random
from collections import Counter

import pytest

from engine import EngineDeadError, EngineError, RequestError, SamplingParams
from engine.runtime.prefix_index import prefixes_of
from engine.runtime.request import Delta
from engine.runtime.router import Router, checked_replica
from engine.scheduling.images import PromptImages
from engine.scheduling.prompt import Prompt

from support.intakes import bare_intake
from support.prerequisites import Background, FakeAdapter

_INTAKE = bare_intake(vocab_size=1 << 17, max_model_len=1 << 18)


class FakeLoop:
    death = step_timeout = None

    def __init__(self):
        self.listeners = {}

    def submit(self, requests, listener):
        self.listeners |= dict.fromkeys(requests, listener)

    def abort(self, requests):
        for request in requests:
            self.listeners.pop(request, None)


class RouterHarness:
    def __init__(self, replicas=2, cache_tokens=1 << 20, max_num_seqs=256):
        self.loops, self.heard = [FakeLoop() for _ in range(replicas)], []
        self.router = Router(
            self.loops, block_size=16, cache_tokens=cache_tokens, max_num_seqs=max_num_seqs
        )

    def listen(self, _, update):
        self.heard.append(update)

    def send(self, tokens, to=None, salt=None, n=1):
        request = _INTAKE.request(tokens, SamplingParams(n=n), cache_salt=salt)
        request.pinned_replica = to
        self.router.submit([request], self.listen)
        return request

    def tell(self, request, update):
        self.loops[request.replica].listeners[request](request, update)

    def begin(self, request):
        self.tell(request, Delta(0, "", [1]))
        return request

    def finish(self, request, answer=()):
        for output in request.output.outputs:
            output.token_ids += answer
            self.tell(request, Delta(output.index, "", [], finish_reason="stop"))
        return request


def text(seed, length):
    return random.Random(seed).choices(range(1 << 17), k=length)


def spread(requests):
    return sorted(Counter(request.replica for request in requests).values())


@pytest.mark.parametrize("differs", ["adapter", "image"])
def test_a_prefix_draws_only_requests_with_its_adapter_and_images(differs):
    harness, tokens = RouterHarness(), text(0, 2000)

    def send(digest, to=None):
        request = _INTAKE.request(tokens, SamplingParams())
        images = PromptImages(images=(Background().image(digest, range(4, 900)),))
        own = {"adapter": FakeAdapter(digest)} if differs == "adapter" else {"images": images}
        request.choices[0].sequence.prompt, request.pinned_replica = Prompt(tokens, **own), to
        harness.router.submit([request], harness.listen)
        return harness.finish(request).replica

    send(b"a", to=0), send(b"b", to=1)
    assert [send(digest) for digest in (b"b", b"b", b"a", b"a")] == [1, 1, 0, 0]


@pytest.mark.parametrize("cache_tokens", [0, 1 << 20])
def test_requests_that_arrive_together_are_spread(cache_tokens):
    harness = RouterHarness(4, cache_tokens)
    assert spread(harness.send(text(seed, 100)) for seed in range(40)) == [10] * 4


def test_a_long_prompt_counts_until_it_is_computed():
    harness = RouterHarness()
    long = harness.send(text(0, 8000))
    assert all(harness.send(text(seed, 50)).replica != long.replica for seed in range(1, 20))
    harness.begin(long)
    assert harness.send(text(20, 50)).replica == long.replica


@pytest.mark.parametrize("home", [0, 1])
@pytest.mark.parametrize(("system", "answer"), [(0, 400), (2000, 400), (120_000, 4000)])
def test_a_second_turn_follows_its_answer_also_to_the_busier_replica(home, system, answer):
    harness, first = RouterHarness(), [*text(0, system), 1, 2, 3]
    harness.finish(harness.send(first, to=1 - home))
    harness.finish(harness.send(first, to=home), text(1, answer))
    for seed in range(2, 6):
        harness.begin(harness.send(text(seed, 50), to=home))
    assert harness.send([*first, *text(1, answer), 4, 5]).replica == home


def test_a_prefix_counts_only_with_its_salt_and_while_the_cache_can_hold_it():
    def route(salt, tokens_since):
        harness = RouterHarness(cache_tokens=1024)
        harness.finish(harness.send(text(0, 512), to=1, salt="a"))
        harness.finish(harness.send(text(1, tokens_since), to=1))
        return harness.send(text(0, 600), salt=salt).replica

    assert (route("a", 512), route("b", 512), route(None, 512), route("a", 1024)) == (1, 0, 0, 0)


def test_a_system_prompt_does_not_leave_replicas_idle():
    harness = RouterHarness(4)
    counts = spread(harness.begin(harness.send(text(0, 2000) + text(n, 50))) for n in range(1, 33))
    assert len(counts) == 4 and counts[-1] - counts[0] <= 1


def test_questions_on_one_document_stay_together_when_all_are_busy():
    harness = RouterHarness(4)
    for seed in range(100, 132):
        harness.send(text(seed, 100))
    for document in range(8):
        assert spread(harness.send([*text(document, 4000), n]) for n in range(8)) == [8]


def test_a_request_does_not_queue_for_its_prefix_beside_a_replica_with_room():
    harness = RouterHarness(max_num_seqs=2)
    harness.finish(harness.send(text(0, 4000), to=0))
    harness.begin(harness.send([1], to=0, n=2))
    assert harness.send(text(0, 4100)).replica == 1


def test_however_a_request_ends_it_leaves_no_load():
    harness, rng = RouterHarness(3, 4096), random.Random(0)
    requests = [
        harness.send(text(n % 7, rng.randint(1, 900)), n=rng.randint(1, 3)) for n in range(99)
    ]
    for request in rng.sample(requests, len(requests)):
        listener = harness.loops[request.replica].listeners[request]
        if rng.random() < 0.5:
            harness.begin(request)
        rng.choice(
            [
                harness.finish,
                lambda r: harness.tell(r, EngineError()),
                lambda r: harness.router.abort([r]),
            ]
        )(request)
        listener(request, Delta(0, "", [], finish_reason="stop"))  # It was already on its way.
    assert not harness.router._routed
    for replica in harness.router._replicas:
        assert (replica.load, replica.sequences, replica.index._users) == (0, 0, {})


def test_one_listener_is_one_client():
    harness = RouterHarness()
    harness.send([1], to=0), harness.send([2], to=0)
    assert len(set(harness.loops[0].listeners.values())) == 1


def test_a_replica_that_dies_as_it_is_chosen_loses_no_request():
    harness = RouterHarness()

    def die(*_):
        harness.loops[0].death = EngineDeadError("It was killed.")
        raise harness.loops[0].death

    harness.loops[0].submit = die
    assert [harness.send([n]).replica for n in range(3)] == [1, 1, 1]
    assert len(harness.loops[1].listeners) == 3 and harness.router.death is None
    with pytest.raises(EngineDeadError, match=r"rank 0 is gone.*killed"):
        harness.send([1], to=0)
    harness.loops[1].death = EngineDeadError("It has hung.")
    assert harness.router.death is not None
    with pytest.raises(EngineDeadError):
        harness.send([1])


@pytest.mark.parametrize("rank", [-1, 2, "2", "one", 0.5])
def test_a_rank_that_does_not_exist_is_refused(rank):
    assert [checked_replica(valid, 2) for valid in (None, 0, "1")] == [None, 0, 1]
    with pytest.raises(RequestError, match=f"no data parallel rank {rank}.*0 to 1"):
        checked_replica(rank, 2)


def test_a_long_prompt_has_few_prefixes():
    prefixes = prefixes_of(text(0, 1 << 17), b"", 16)
    assert len(prefixes) < 800 and sum(tokens for _, tokens in prefixes) > 0.99 * (1 << 17)
