"""Whole models on the simulated platforms, against transformers. No GPU is involved."""

import pytest

from engine import LLM, SamplingParams

from support.models import assert_matches, load_reference, save_tiny_model

PROMPTS = ["A", "Ragged, and long enough to be cut into chunks.", "Three"]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=count, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    for count in (6, 2, 3)
]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("platform", "model_type", "changes", "settings"),
    [
        ("rocm", "llama", {}, {}),
        pytest.param("cuda", "qwen3", {"head_dim": 32}, {}, marks=pytest.mark.slow),
        pytest.param(
            "rocm", "mixtral", EXPERTS, {"tensor_parallel_size": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=["rocm", "cuda", "experts-on-two-ranks"],
)
def test_logprobs_match_transformers(
    tmp_path, monkeypatch, platform, model_type, changes, settings
):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    model = save_tiny_model(tmp_path, model_type, **changes)
    limits = {"max_model_len": 64, "max_num_batched_tokens": 32}
    with LLM(model, platform=platform, simulate=True, dtype="float32", **limits, **settings) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    reference = load_reference(model)
    for result in results:
        assert_matches(reference, result)
