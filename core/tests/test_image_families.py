"""Each family that takes images gives transformers' logprobs."""

from dataclasses import replace
from itertools import pairwise

import pytest

from engine import LLM, SamplingParams
from engine.scheduling import scheduler

from support.vision import (
    FIRST_ID,
    VISION_FAMILIES,
    Reference,
    drawn,
    save_vision_model,
    without_image_process,
)

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
EVERYDAY = ("qwen3_vl", "gemma3", "gemma4", "mistral3")


def chat(first, second):
    parts = [{"type": "image", "image": first}, {"type": "text", "text": " beside "}]
    return [{"role": "user", "content": [*parts, {"type": "image", "image": second}]}]


def check(folder, family, platform, monkeypatch, **settings):
    model, batches, pack = save_vision_model(folder, family), [], scheduler.pack_batch
    monkeypatch.setattr(
        scheduler, "pack_batch", lambda *given: batches.append(pack(*given)) or batches[-1]
    )
    budget = 100 if "gemma4" in family else 24
    settings |= {"max_num_batched_tokens": budget, "max_num_seqs": 4, "max_model_len": 400}
    first = chat(drawn(30, 18), drawn(16, 28, seed=1))
    other = chat(drawn(30, 18), drawn(16, 28, seed=2))  # Its tokens are the same.
    later = [*first, {"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Oh"}]
    with without_image_process(), LLM(model, platform=platform, dtype="float32", **settings) as llm:
        (scored,) = llm.chat(first, replace(GREEDY, prompt_logprobs=1), use_tqdm=False)
        chunks = [batch.token_ids for batch in batches]
        changed, next_turn = llm.chat([other, later], GREEDY, use_tqdm=False)

    reference = Reference(model, family)
    for messages, result in ((first, scored), (other, changed), (later, next_turn)):
        reference.assert_matches(messages, result)
    assert changed.num_cached_tokens < next_turn.num_cached_tokens
    if family in ("gemma3", "gemma4_moe", "gemma4_unified"):
        assert scored.prompt_token_ids[budget - 1 : budget + 1] == [FIRST_ID] * 2
        assert len(chunks[0]) < budget
    else:
        assert any(a[-1] == b[0] == FIRST_ID for a, b in pairwise(chunks))


@pytest.mark.parametrize(
    "family",
    [x if x in EVERYDAY else pytest.param(x, marks=pytest.mark.slow) for x in VISION_FAMILIES],
)
def test_two_images_in_chunks(tmp_path, monkeypatch, family):
    check(tmp_path, family, "cpu", monkeypatch)


def test_an_icon_that_takes_one_token(tmp_path):
    model, messages = save_vision_model(tmp_path, "mistral3"), chat(drawn(3, 3), drawn(16, 28))
    with without_image_process(), LLM(model, platform="cpu", dtype="float32") as llm:
        (result,) = llm.chat(messages, GREEDY, use_tqdm=False)
    Reference(model, "mistral3").assert_matches(messages, result)  # It encodes the two together.
