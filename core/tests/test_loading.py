"""Checkpoints as people have them, sound and broken."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, ModelError, SamplingParams
from engine.models.checkpoints.checkpoint import DummyCheckpoint

from support.families import save_family
from support.models import assert_matches, load_reference, save_tiny_model

SCORED = SamplingParams(temperature=0, max_tokens=8, logprobs=1, prompt_logprobs=1, ignore_eos=True)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))


def assert_runs_like_transformers(model):
    with LLM(model, platform="cpu") as llm:
        (result,) = llm.generate("A prompt that is longer than the rope's original length.", SCORED)
    assert_matches(load_reference(model), result)


@pytest.mark.parametrize(
    "changes",
    [
        {"shard_size": "100KB"},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
        {"rope_parameters": LLAMA3_ROPE},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_variants_of_llama(tmp_path, changes):
    assert_runs_like_transformers(save_tiny_model(tmp_path, **changes))


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_older_spellings_of_rope(folder, key):
    edit_config(
        folder, rope_parameters=..., rope_theta=50.0, rope_scaling={key: "linear", "factor": 4.0}
    )
    assert_runs_like_transformers(folder)


def test_a_stored_head_wins_over_a_config_that_ties_it(folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_runs_like_transformers(folder)


def test_a_head_that_differs_only_in_its_last_row_wins_too(folder, monkeypatch):
    monkeypatch.setattr(
        "engine.models.checkpoints.checkpoint._COMPARED_VALUES", 1000, raising=False
    )
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"][:-1] = tensors["model.embed_tokens.weight"][:-1]
    tensors["lm_head.weight"][-1] *= 10
    save_file(tensors, path)
    edit_config(folder, tie_word_embeddings=True)
    assert_runs_like_transformers(folder)


def test_a_config_saved_with_a_byte_order_mark(folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    with LLM(folder, platform="cpu") as llm:
        assert len(llm.generate("Hi", SCORED)[0].outputs[0].token_ids) == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertModel"]}, "BertModel.*LlamaForCausalLM"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1.0}}, "spiral"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized as hqq"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1.0}}, "config.json.*factor"),
        ({"partial_rotary_factor": 0.5, "rope_parameters": ...}, "partial_rotary_factor = 0.5"),
        ({"is_causal": False}, "is_causal = False"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"model_type": "wombat"}, "'wombat', which transformers does not know"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"intermediate_size": 100}, r"gate_proj.weight as \[96, 64\], not \[100, 64\]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
    ],
)
def test_a_config_that_cannot_run_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder, platform="cpu")


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("model.safetensors", None, "neither model.safetensors.*--load-format dummy"),
        ("model.safetensors", 50_000, "model.safetensors is truncated"),
        ("model.safetensors", 0, "model.safetensors is truncated"),
        ("config.json", None, "no config.json"),
        ("config.json", 40, "config.json cannot be read as JSON"),
        ("tokenizer.json", None, "tokenizer.*--skip-tokenizer-init"),
        ("tokenizer.json", 40, "tokenizer.*--skip-tokenizer-init"),
    ],
)
def test_a_missing_or_truncated_file_is_named(folder, name, keep, message):
    path = folder / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ModelError, match=message):
        LLM(folder, platform="cpu")


def test_a_missing_shard_is_named(tmp_path):
    save_tiny_model(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks {shard.name}"):
        LLM(tmp_path, platform="cpu")


@pytest.mark.parametrize("shards", [{"a": 1}, {"a": None, "b": "x"}, {"a": ["x"]}, {}, ["x"], None])
def test_an_index_without_file_names_is_named(folder, shards):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(ModelError, match=r"index\.json of .* needs a weight_map"):
        LLM(folder, platform="cpu")


def test_a_saved_rope_buffer_is_no_stray_weight(folder):
    path = folder / "model.safetensors"
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file({name: t.clone() for name, t in load_file(path).items()} | buffer, path)
    assert_runs_like_transformers(folder)


@pytest.mark.parametrize("name", ["./no/such/folder", "HuggingFaceTB/SmolLM2-no-such-model"])
def test_an_unknown_model_is_named(name):
    with pytest.raises(ModelError, match=f"Cannot find the model '{name}'"):
        LLM(name, platform="cpu")


@pytest.mark.parametrize(
    ("offline", "message"), [("1", "Unset HF_HUB_OFFLINE"), ("0", "hub cannot be reached")]
)
@pytest.mark.slow
def test_a_hub_that_is_out_of_reach_is_named(tmp_path, offline, message):
    code = (
        "from engine.models.checkpoints.repository import Repository;"
        "Repository('some/model').find('config.json')"
    )
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        variables = os.environ | hub | {"HF_HUB_OFFLINE": offline, "no_proxy": "*"}
        done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    last_line = done.stderr.decode().splitlines()[-1]
    assert "ModelError" in last_line and message in last_line


@pytest.mark.parametrize(
    ("family", "older"),
    [
        (
            "gemma3_text",
            {
                "layer_types": ...,
                "_sliding_window_pattern": ...,
                "sliding_window_pattern": 2,
                "rope_theta": 500.0,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 4.0},
            },
        ),
        (
            "phi3",
            {
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.5,
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1.0, 1.1, 1.2, 1.3],
                    "long_factor": [1.5, 2.0, 4.0, 8.0],
                },
            },
        ),
    ],
)
def test_a_config_of_transformers_4_means_the_same(tmp_path, family, older):
    reference = load_reference(save_family(tmp_path, family))
    edit_config(tmp_path, rope_parameters=..., dtype=..., torch_dtype="float32", **older)
    with LLM(tmp_path, platform="cpu") as llm:
        assert_matches(reference, llm.generate("Longer than its window and rope.", SCORED)[0])


def to_bin(folder, change=lambda tensors: tensors, **options):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    torch.save(change(tensors), folder / "pytorch_model.bin", **options)
    path.unlink()


@pytest.mark.parametrize(("family", "zipped"), [("opt", True), ("gpt2", False)])
def test_bin_weights_of_a_model_saved_without_its_head(tmp_path, family, zipped):
    reference = load_reference(save_family(tmp_path, family))
    to_bin(
        tmp_path,
        lambda tensors: {name.partition(".")[2]: tensor for name, tensor in tensors.items()},
        _use_new_zipfile_serialization=zipped,
    )
    with LLM(tmp_path, platform="cpu") as llm:
        assert_matches(reference, llm.generate("Hello", SCORED)[0])
    with pytest.raises(ModelError, match=r"neither model\.safetensors nor an index"):
        LLM(tmp_path, platform="cpu", load_format="safetensors")


def test_a_bin_file_runs_no_code(folder):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    to_bin(folder, lambda tensors: tensors | {"extra": Code()})
    with pytest.raises(ModelError, match="objects other than tensors"):
        LLM(folder, platform="cpu")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("keep", [0, 50_000])
def test_a_truncated_bin_file_is_named(folder, keep):
    to_bin(folder)
    os.truncate(folder / "pytorch_model.bin", keep)
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is (truncated|damaged)"):
        LLM(folder, platform="cpu")


def add_tensor(folder, name):
    path = folder / "model.safetensors"
    save_file(
        {key: t.clone() for key, t in load_file(path).items()} | {name: torch.ones(1, 64)}, path
    )


@pytest.mark.parametrize(
    ("family", "architecture", "head"),
    [
        ("llama", "FSDPLlamaForCausalLM", "v_head.summary.weight"),
        ("llama", "AutoModelForCausalLMWithValueHead", "value_head.weight"),
        ("gpt_neox", "FSDPGPTNeoXForCausalLM", "score.weight"),
    ],
)
def test_what_a_trainer_leaves_behind(tmp_path, family, architecture, head):
    save_tiny_model(tmp_path, family)
    edit_config(tmp_path, architectures=[architecture])
    add_tensor(tmp_path, head)
    assert_runs_like_transformers(tmp_path)


@pytest.mark.parametrize("name", ["lm_head.bias", "model.layers.0.self_attn.q_proj.lora_A.weight"])
def test_a_leftover_that_could_change_the_result_is_an_error(folder, name):
    add_tensor(folder, name)
    with pytest.raises(ModelError, match=f"does not use, such as {name}"):
        LLM(folder, platform="cpu")


def test_infinity_as_transformers_writes_it(tmp_path):
    rope = LLAMA3_ROPE | {"high_freq_factor": float("inf")}
    save_tiny_model(tmp_path, rope_parameters=rope)
    assert '"__float__": "Infinity"' in (tmp_path / "config.json").read_text()
    assert_runs_like_transformers(tmp_path)


def test_large_dummy_matrices_differ_by_name_and_in_each_row():
    first, again, other = (DummyCheckpoint().take(name, 600, 4096).read() for name in "aab")
    assert first.equal(again) and not first.equal(other)
    assert len(first[:, :16].float().unique(dim=0)) == 600
    assert first.float().std() == pytest.approx(0.04 / 12**0.5, rel=0.01)
