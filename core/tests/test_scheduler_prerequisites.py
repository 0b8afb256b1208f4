"""Who waits for an adapter's slot or for the image encoder, and for how long."""

import gc
import weakref

from engine.scheduling.adapters import AdapterSlots
from engine.scheduling.image_embeddings import ImageEmbeddings
from engine.scheduling.images import PromptImages
from engine.scheduling.prompt import Prompt

from support.prerequisites import Background, FakeAdapter
from support.scheduling import add, complete, make_scheduler


def with_slots(count, **options):
    background = Background()
    return background, make_scheduler(needs=AdapterSlots(count, background.load), **options)


def adapted(digest):
    return Prompt([1, 2, 3], adapter=FakeAdapter(digest))


def pictured(background, digest=b"x", length=40):
    image = background.image(digest, range(2, length - 2))
    return Prompt([1] * length, images=PromptImages(images=(image,)))


def run_step(scheduler, background):
    """Gives the step's sequences."""
    step = scheduler.schedule()
    background.finish_all()
    if step:
        complete(scheduler, step)
    return [chunk.sequence for chunk in step.chunks] if step else []


def test_a_busy_adapter_does_not_starve_another():
    background, scheduler = with_slots(1)
    for number in range(200):
        add(scheduler, adapted(b"a"), max_tokens=10, client=number)
        if number == 10:
            (other,) = add(scheduler, adapted(b"b"))
        run_step(scheduler, background)
        if number > 10 and other.finish_reason:
            break
    assert number <= 10 + 64 + 10 + 5, "its wait for a slot, the longest answer, and the load"


def test_alternating_adapters_still_run_in_batches():
    background, scheduler = with_slots(1, max_num_seqs=32)
    for number in range(64):
        add(scheduler, adapted(b"ab"[number % 2 :][:1]), max_tokens=100)
    sizes = [len(run_step(scheduler, background)) for _ in range(210)]
    assert not scheduler.waiting and not scheduler.running
    assert set(sizes) == {0, 32} and background.loads == [(1, b"a"), (1, b"b")]


def test_the_slot_that_was_used_least_recently_is_taken():
    background, scheduler = with_slots(2)
    for digest in b"a", b"b", b"a", b"c", b"a", b"b":
        (sequence,) = add(scheduler, adapted(digest))
        while not sequence.finish_reason:
            run_step(scheduler, background)
    assert background.loads == [(1, b"a"), (2, b"b"), (2, b"c"), (2, b"b")]


def test_the_base_model_runs_past_any_number_that_wait_for_a_slot():
    _, scheduler = with_slots(1, max_num_seqs=4)
    add(scheduler, adapted(b"a"), n=100)
    (base,) = add(scheduler, [1, 2, 3])
    assert [chunk.sequence for chunk in scheduler.schedule().chunks] == [base]
    assert len(scheduler.waiting) == 100


def test_few_queued_images_are_encoded_ahead_and_clients_take_turns():
    background, scheduler = Background(), make_scheduler(max_num_seqs=2, needs=ImageEmbeddings())
    prompts = [pictured(background, bytes([number])) for number in range(100)]
    batch = [add(scheduler, prompt, max_tokens=30, client="batch")[0] for prompt in prompts]
    (late,) = add(scheduler, pictured(background), max_tokens=30, client="late")
    ran = [sequence for _ in range(20) for sequence in run_step(scheduler, background)]
    assert len(background.encodings) == 2 + 4
    ran += [sequence for _ in range(100) for sequence in run_step(scheduler, background)]
    assert list(dict.fromkeys(ran))[:7] == [batch[0], late, *batch[1:6]]


def test_embeddings_are_freed_after_their_last_chunk_and_not_made_for_a_cached_image():
    background, scheduler = Background(), make_scheduler(budget=16, needs=ImageEmbeddings())
    prompt = pictured(background, length=34)
    (first,) = add(scheduler, prompt, max_tokens=50)
    while not first.computed:
        run_step(scheduler, background)
    rows = weakref.ref(background.encodings.pop().result())
    assert rows() is not None
    run_step(scheduler, background)
    gc.collect()
    assert first.computed == 32 and rows() is None

    (second,) = add(scheduler, prompt)
    assert second in run_step(scheduler, background)
    assert second.cached_tokens == 32 and not background.encodings


def test_an_abort_cancels_the_encoding():
    background, scheduler = Background(), make_scheduler(needs=ImageEmbeddings())
    (sequence,) = add(scheduler, pictured(background))
    assert scheduler.schedule() is scheduler.schedule() is None
    scheduler.finish(sequence)
    assert [future.cancelled() for future in background.encodings] == [True]
    assert not scheduler.waiting


def test_the_next_turn_resumes_before_a_span_that_ends_the_prompt():
    background = Background()
    scheduler = make_scheduler(hybrid=True, needs=ImageEmbeddings())
    images = PromptImages(images=(background.image(b"x", range(100, 200), bidirectional=True),))
    for length in 202, 230:
        (sequence,) = add(scheduler, Prompt([1] * 202 + [2] * (length - 202), images=images))
        while not sequence.finish_reason:
            run_step(scheduler, background)
    assert sequence.cached_tokens == 96
