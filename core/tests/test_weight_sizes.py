"""The estimate's counts of weights and cache, against what real loads are handed and report."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from engine import sdk
from engine._settings import Settings
from engine.models.checkpoints.gguf.repository import gguf_repository
from engine.models.checkpoints.quantized.expected import expected_formats
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.registry import define
from engine.models.sharding import Shard
from engine.models.source import model_source
from engine.models.weight_sizes import weight_sizes
from engine.platforms.discovery import plugin_named
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.memory.counting import plain_estimate
from engine.runtime.startup.planning import plan_worker

from support.families import FAMILIES, definition_of, plan, save_family
from support.gguf_files import save_llama
from support.models import save_tiny_model
from support.plugins import HAS_NATIVE

_EVERYDAY = ("deepseek_v3", "qwen3_next")
# Learned positions, and a second rope table for long contexts, are not counted.
_WITH_MORE_TABLES = ("gpt2", "opt", "phi3", "mistral3")


def estimate_of(definition, repository, config, platform="cpu"):
    weights = weight_sizes(definition, repository, config).for_context(config.max_model_len)
    plain = plain_estimate(config, weights, accelerator=False, host_bytes=None)
    return plugin_named(platform).load().refine_memory_estimate(config, plain)


def placed_bytes(definition, repository, config):
    sizes = []

    class Counting(sdk.TorchOps):
        def __getattribute__(self, name):
            if name in ("constant", "float32_constant", "expert_matrices", "head_matrices"):
                return lambda weight: sizes.append(weight.read().numel() * 4) or weight.read()
            return super().__getattribute__(name)

    shard = Shard(0, config.world_size)
    source = model_source(definition, repository, config.max_model_len, shard, config)
    source.build(Counting(sdk.TorchDevice(config)))
    return sum(sizes)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in _EVERYDAY else pytest.mark.slow) for name in FAMILIES],
)
def test_every_family_whole_and_split(tmp_path, family):
    model = save_family(tmp_path, family)
    definition, repository = definition_of(model), Repository(model)
    for ranks in (2, 1):
        config = plan(model, "cpu", tensor_parallel_size=ranks, max_model_len=64)
        estimate = estimate_of(definition, repository, config)
        really = placed_bytes(definition, repository, config)
        left_out = 64 * 64 * 4 if family in _WITH_MORE_TABLES else 0
        assert 0 <= really - estimate.weight_bytes <= left_out
    worker = plugin_named("cpu").load().create_worker(config)
    budget = worker.load(model_source(definition, None, 64, config=config))
    assert sum(estimate.block_bytes) == budget.block_bytes + sum(budget.group_block_bytes)
    assert estimate.slot_bytes == budget.slot_bytes


def test_a_model_on_transformers_class(tmp_path):
    model = save_tiny_model(tmp_path, "olmo2", tie_word_embeddings=True)
    estimate = estimate_of(definition_of(model), Repository(model), plan(model, "cpu"))
    stored = Path(model, "model.safetensors").stat().st_size
    assert estimate.weight_bytes == pytest.approx(stored, rel=0.02)


@pytest.mark.skipif(not HAS_NATIVE, reason="it is not built")
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("types", [("F16",), ("Q4_K", "Q6_K", "Q8_0", "Q5_1")])
def test_what_native_packs(tmp_path, types, quantization):
    save_llama(path := tmp_path / "m.gguf", types)
    repository = gguf_repository(Repository(str(path)))
    definition = define(read_config(repository), repository)
    settings = Settings(model=str(path), quantization=quantization)
    config = plan_worker(settings, select_platform(this_host(), "native"), definition)
    config = replace(config, cache_dir=tmp_path / "cache")
    worker = plugin_named("native").load().create_worker(config)
    worker.load(model_source(definition, repository, config.max_model_len, config=config))
    worker.close()
    [packed] = config.cache_dir.glob("*/*")
    estimate = estimate_of(definition, repository, config, "native")
    assert estimate.weight_bytes == pytest.approx(packed.stat().st_size, rel=0.05)


def compressed(ignore, **weights):
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "ignore": ignore}
    return config | {"config_groups": {"group_0": {"weights": weights}}}


ATTENTION, EXPERT = "model.layers.1.self_attn.q_proj", "model.layers.10.mlp.experts.0.up_proj"


@pytest.mark.parametrize(
    ("config", "attention", "expert"),
    [
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, ("uint8", 256), ("uint8", 256)),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}, None, ("e4m3", 256)),
        ({"quant_method": "mxfp4"}, None, ("e2m1", 32)),
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn"]}, None, ("uint4", 128)),
        (compressed(["re:.*attn.*", "re:("], num_bits=4, group_size=32), None, ("uint4", 32)),
        (compressed([], type="float", num_bits=4, group_size=16), ("e2m1", 16), ("e2m1", 16)),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*.mlp.*"]}, ("e2m1", 16), None),
    ],
)
def test_the_formats_that_a_configuration_promises(tmp_path, config, attention, expert):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    formats = expected_formats(Repository(str(tmp_path)))
    names = (ATTENTION, EXPERT, "lm_head", "model.layers.2.mlp.gate")
    found = [formats.of(f"{name}.weight", (64, 256)) for name in names]
    assert [item and (item.codes, item.group_size) for item in found] == [
        *(attention, expert, None, None)
    ]
