"""A real model at float32 gives transformers' tokens and logprobs, however it is scheduled."""

import pytest

from engine import LLM, SamplingParams

from support.models import SMOL, assert_matches, load_reference
from support.plugins import NATIVE

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=3, ignore_eos=True)
STORY = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a green notebook. In forty years he had missed only one night, when a storm "
    "tore the door from its hinges and the sea came in as far as the kitchen. That was the night "
    "on which the schooner from Bergen tried to make the harbour, and"
)


@pytest.fixture(scope="module")
def reference():
    return load_reference(SMOL)


@pytest.fixture(scope="module", params=["cpu", NATIVE, "openvino"])
def llm(request):
    # Steps of 48 tokens, and a cache of a few hundred: the story is chunked, and crowds preempt.
    small = {"max_model_len": 128, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": 12 << 20}
    with LLM(SMOL, platform=request.param, dtype="float32", **small) as llm:
        yield llm


def test_alone(llm, reference):
    (result,) = llm.generate("The capital of France is", GREEDY)
    assert result.outputs[0].text.startswith(" Paris")
    assert_matches(reference, result)


def test_in_a_ragged_batch(llm, reference):
    prompts = ["Hello", "def fibonacci(n):\n    if n", "One, two, three, four, five, six, seven,"]
    results = llm.generate(prompts, GREEDY)
    assert [result.prompt for result in results] == prompts
    for result in results:
        assert_matches(reference, result)


def test_chunked_with_the_prompt_scored(llm, reference):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=1, prompt_logprobs=1)
    (result,) = llm.generate("Chapter 1. " + STORY, params)
    assert len(result.prompt_logprobs) == len(result.prompt_token_ids) > 48
    assert_matches(reference, result)


def test_on_a_prefix_hit(llm, reference):
    (first,) = llm.generate(STORY + " nobody", GREEDY)
    (second,) = llm.generate(STORY + " the captain", GREEDY)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    assert_matches(reference, first)
    assert_matches(reference, second)


def test_after_preemption(llm, reference):
    scheduler = llm._engine.loop.scheduler
    before = scheduler.preemptions
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=1, ignore_eos=True)
    results = llm.generate([f"{year}: {STORY[:100]}" for year in range(1901, 1907)], params)
    assert scheduler.preemptions > before
    for result in results:
        assert_matches(reference, result)
