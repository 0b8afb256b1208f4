"""Whole models on `native`, through `LLM`."""

import logging
import random

import numpy as np
import pytest

from engine import LLM, EngineError, SamplingParams

from support.families import FAMILIES, PROMPT, SCORED, check_family, save_family
from support.models import assert_matches, load_reference, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=30, logprobs=2, ignore_eos=True)


def prompt(seed, length):
    return {"prompt_token_ids": random.Random(seed).choices(range(256), k=length)}


def prompt_scores(model, **settings):
    with LLM(model, platform="native", **settings) as llm:
        (result,) = llm.generate(PROMPT, SCORED, use_tqdm=False)
    pairs = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    return np.array([entry[token].logprob for entry, token in pairs])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_however_it_is_scheduled(tmp_path, family):
    check_family(save_family(tmp_path, family), "native", tolerance=1e-3)


def test_each_instruction_set_matches_transformers_on_odd_sizes(llama):
    from engine_native._kernels import supported_isas

    reference = load_reference(llama)
    for isa in supported_isas():
        with LLM(llama, platform="native", dtype="float32", platform_option={"isa": isa}) as llm:
            assert_matches(reference, llm.generate(PROMPT, SCORED)[0], tolerance=1e-4)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_no_request_thread_or_draft_changes_a_result_by_a_bit(llama, quantization):
    def logprobs(others=(), threads=1, **settings):
        settings |= {"quantization": quantization, "platform_option": {"threads": threads}}
        with LLM(llama, platform="native", **settings) as llm:
            repeating = {"prompt_token_ids": prompt(0, 7)["prompt_token_ids"] * 41}
            return llm.generate([*others, repeating], GREEDY)[-1].outputs[0].logprobs

    alone = logprobs()
    crowd = [prompt(seed, 13 * seed) for seed in range(1, 12)]
    assert logprobs(crowd, threads=3, max_num_batched_tokens=100) == alone
    assert logprobs(threads=2, speculative_config={"method": "ngram"}) == alone


@pytest.mark.slow
def test_contexts_that_are_split_in_several_rounds_give_the_same_bits(tmp_path):
    """With 128 heads and a latent of 512, the partial results of 125 segments fill a round."""
    sizes = {"num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512}
    model = save_family(tmp_path, "deepseek_v3", num_hidden_layers=1, **sizes)

    def logprobs(threads):
        settings = {"max_model_len": 512, "platform_option": {"threads": threads}}
        with LLM(model, platform="native", **settings) as llm:
            return llm.generate(prompt(0, 400), GREEDY)[0].outputs[0].logprobs

    assert logprobs(threads=64) == logprobs(threads=1)


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.05), ("int4", 0.5)])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantization_is_near_and_float32_leaves_activations_alone(
    tmp_path, caplog, family, quantization, most
):
    model = save_family(tmp_path, family)
    exact = prompt_scores(model, dtype="float32")
    with caplog.at_level(logging.INFO, "engine"):
        weights_only = prompt_scores(model, dtype="float32", quantization=quantization)
        assert "activations float32" in caplog.text and "rounded" not in caplog.text
        both = prompt_scores(model, quantization=quantization, kv_cache_dtype="float32")
        assert "Activations are rounded to int8" in caplog.text
    assert 1e-3 < np.abs(weights_only - exact).mean() < most
    assert 1e-3 < np.abs(both - weights_only).mean() < 0.05


def test_int4_keeps_the_vocabulary_and_routers_at_8_bits(tmp_path):
    from engine_native import _compile_cache

    prompt_scores(save_family(tmp_path / "model", "mixtral"), quantization="int4")
    (entry,) = tmp_path.glob("cache/native/*/*")
    places = _compile_cache.load(entry)[0]["parameters"]
    layouts = [layout for place in places for layout in place.get("layouts", ())]
    assert sorted(x["rows"] for x in layouts if x["codes"] == "uint8") == [4, 4, 260, 260]
    assert {x["codes"] for x in layouts} == {"uint4", "uint8"}


def test_a_weight_past_float16_is_refused(tmp_path):
    model = load_reference(save_tiny_model(tmp_path))
    model.lm_head.weight.data[3, 5] = 1e6
    model.save_pretrained(tmp_path)
    with pytest.raises(
        EngineError, match=r"lm_head.weight overflows float16\. Use --dtype float32"
    ):
        LLM(tmp_path, platform="native")
    assert [path.name for path in tmp_path.glob("cache/native/*")] == ["lock"]


def test_it_is_chosen_first_and_yields_a_model_that_it_cannot_run(tmp_path, caplog, monkeypatch):
    monkeypatch.delenv("ENGINE_PLATFORM", raising=False)
    model = save_tiny_model(tmp_path, "olmo2")
    with caplog.at_level(logging.INFO, "engine"), LLM(model) as llm:
        assert_matches(load_reference(model), llm.generate(PROMPT, SCORED)[0])
    assert "Platform: native" in caplog.text and "native cannot run Olmo2" in caplog.text


@pytest.mark.parametrize("threads", ["0", "-1", "two", "1.5", "1025", ""])
def test_a_wrong_number_of_threads_is_refused(llama, threads):
    with pytest.raises(EngineError, match="threads must be auto or from 1 to 1024"):
        LLM(llama, platform="native", platform_option={"threads": threads})


def test_an_instruction_set_that_the_cpu_lacks_is_refused(llama):
    from engine_native._kernels import supported_isas

    missing = "avx2" if "neon" in supported_isas() else "neon"
    with pytest.raises(EngineError, match=f"cannot run .* isa={missing}.* one of: .*portable"):
        LLM(llama, platform="native", platform_option={"isa": missing})
