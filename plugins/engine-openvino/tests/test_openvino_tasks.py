"""Whole models that pool, see or take adapters, against transformers."""

import numpy as np
import pytest

from engine import LLM, LoRARequest, SamplingParams

from support.adapters import save_adapter
from support.families import PROMPT, SCORED
from support.models import assert_matches, load_reference, save_tiny_model
from support.pooling import TEXTS, mean_embeddings, save_embedder
from support.vision import Reference, drawn, save_vision_model, without_image_process

SETTINGS = {"platform": "openvino", "dtype": "float32"}


def test_an_encoder_embeds_texts_of_one_step(tmp_path):
    model = save_embedder(tmp_path)
    with LLM(model, **SETTINGS) as llm:
        found = [result.outputs.embedding for result in llm.embed(TEXTS)]
    np.testing.assert_allclose(found, mean_embeddings(model, TEXTS), atol=1e-4)


@pytest.mark.slow
def test_images_that_are_longer_than_gemmas_window(tmp_path):
    model = save_vision_model(tmp_path, "gemma4_moe")
    parts = [{"type": "image", "image": drawn(30, 18, seed)} for seed in range(2)]
    messages = [{"role": "user", "content": parts}]
    settings = SETTINGS | {"max_model_len": 400, "max_num_batched_tokens": 100}
    with without_image_process(), LLM(model, **settings) as llm:
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=4, logprobs=2))
    Reference(model, "gemma4_moe").assert_matches(messages, result)


def test_an_adapter_beside_its_base(tmp_path):
    model = save_tiny_model(tmp_path / "base")
    base = load_reference(model)
    merged = save_adapter(tmp_path / "adapter", base)
    requests = [LoRARequest("adapter", 1, str(tmp_path / "adapter")), None]
    with LLM(model, **SETTINGS, max_model_len=64, enable_lora=True) as llm:
        results = llm.generate([PROMPT] * 2, SCORED, lora_request=requests)
    for reference, result in zip((merged, base), results, strict=True):
        assert_matches(reference, result, 0.01)
