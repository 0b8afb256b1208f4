"""Whole models in simulation, against transformers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from engine import LLM, SamplingParams
from engine_ascend._device import NpuDevice
from engine_ascend._platform import AscendPlatform
from engine_ascend._simulation import runtime
from engine_ascend._simulation.operators import NAMESPACE

from support.models import SMOL, load_reference, save_tiny_model
from support.servers import running_server

# The longest crosses a block's end while it decodes.
PROMPTS = ["abcde" * 25, "Hello", "A prompt of middling length, for a mixed batch."]
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=1)
TOLERANCE = 0.15


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("heads-of-128"), head_dim=128)


@pytest.fixture
def calls(monkeypatch):
    """Keeps the worker in this process, and counts the operators that it calls."""
    counts, declared = Counter(), AscendPlatform.capabilities

    class Counting:
        def __getattr__(self, name):
            counts[name] += 1
            return getattr(NAMESPACE, name)

    monkeypatch.setattr(NpuDevice, "operators", Counting())
    monkeypatch.setattr(
        AscendPlatform, "capabilities", lambda *a: replace(declared(*a), environments=())
    )
    return counts


def worst_error(model, graphs=False, prompts=PROMPTS, **settings):
    settings = {"dtype": "float16", "max_num_seqs": 4, "max_num_batched_tokens": 100} | settings
    options = {"graphs": graphs}
    with LLM(model, platform="ascend", simulate=True, platform_option=options, **settings) as llm:
        results = llm.generate(prompts, PARAMS)
    reference, errors = load_reference(model), []
    for result in results:
        output = result.outputs[0]
        with torch.no_grad():
            logits = reference(torch.tensor([result.prompt_token_ids + output.token_ids])).logits
        entries = result.prompt_logprobs[1:] + output.logprobs
        for row, entry in zip(logits[0, :-1].log_softmax(-1), entries, strict=True):
            errors += [abs(row[token].item() - found.logprob) for token, found in entry.items()]
    return torch.tensor(errors).max().item()


def test_heads_of_128_use_every_fused_operator(model, calls):
    assert worst_error(model) < TOLERANCE
    assert set(calls) == {
        "npu_add_rms_norm",
        "npu_fused_infer_attention_score",
        "npu_rms_norm",
        "npu_rotary_mul",
        "npu_scatter_pa_kv_cache",
        "npu_swiglu",
    }
    # Once for each layer of each step.
    assert calls["npu_fused_infer_attention_score"] == calls["npu_swiglu"]


def test_float32_attends_in_plain_torch_and_says_so(model, calls, caplog):
    assert worst_error(model, dtype="float32") < 0.01
    assert "npu_fused_infer_attention_score" not in calls
    assert "in 2 of 2 layers: the fused operator is not documented to take float32" in caplog.text


@pytest.mark.usefixtures("calls")
def test_graphs_are_right_only_because_their_lengths_are_updated(model, monkeypatch):
    assert worst_error(model, graphs=True) < TOLERANCE
    monkeypatch.setattr(runtime.NPUGraph, "update", lambda self, cpu_update_input: None)
    assert worst_error(model, graphs=True) > 5 * TOLERANCE


@pytest.mark.usefixtures("calls")
def test_graphs_with_more_shared_blocks_than_the_cache_has(model):
    block_bytes = 2 * 2 * 128 * 2 * 128 * 2
    prompts = ["abcde" * 52 + ending for ending in "xyz"]
    settings = {"kv_cache_memory_bytes": 6 * block_bytes, "max_num_seqs": 8}
    assert worst_error(model, graphs=True, prompts=prompts, **settings) < TOLERANCE


@pytest.mark.usefixtures("calls")
def test_experts_in_graphs(tmp_path):
    model = save_tiny_model(tmp_path, "mixtral", head_dim=128, num_local_experts=4)
    assert worst_error(model, graphs=True, prompts=PROMPTS[1:]) < TOLERANCE


@pytest.mark.slow
def test_two_ranks_with_graphs(model):
    assert worst_error(model, graphs=True, tensor_parallel_size=2) < TOLERANCE


@pytest.mark.slow
def test_a_real_model_is_served_to_the_openai_client():
    question = {"role": "user", "content": "Which city is the capital of Italy?"}
    with running_server(SMOL, "--platform", "ascend", "--simulate") as server:
        create = server.client().chat.completions.create
        answer = create(model=SMOL, messages=[question], temperature=0, max_tokens=12)
    assert "Rome" in answer.choices[0].message.content
