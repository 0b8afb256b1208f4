"""Quantized safetensors, packed here. The `formats` session has their own tools write them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, ModelError, SamplingParams
from engine.models.checkpoints import weights
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.stored import stored_files, stored_weights

from support.hub import OLD
from support.models import assert_matches, load_reference, save_tiny_model
from support.packed import EVERY_FORMAT, from_packed

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=1, prompt_logprobs=1, ignore_eos=True)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def words(codes, bits=4, order=None):
    """Packed along the last axis into int32, the first code lowest."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    fields = fields[..., order] if order else fields
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def integers(outputs, inputs, groups, bits=4):
    """Codes, scales and zero points, and the matrix, where `groups` has each input's."""
    codes = torch.randint(2**bits, (outputs, inputs))
    zeros = torch.randint(2**bits, (outputs, int(groups.max()) + 1))
    scales = (torch.rand(zeros.shape) / 2**bits / 2).half()
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(outputs, inputs, bits=4, size=32, less=1, desc_act=False):
    groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // size
    codes, scales, zeros, matrix = integers(outputs, inputs, groups, bits)
    return matrix, {
        "qweight": words(codes, bits).T,
        "scales": scales.T,
        "qzeros": words((zeros.T - less) % 2**bits, bits),
        "g_idx": groups.int(),
        "bias": torch.zeros(outputs),
    }


def awq(outputs, inputs):
    codes, scales, zeros, matrix = integers(outputs, inputs, torch.arange(inputs) // 32)
    qweight, qzeros = (words(item.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for item in (codes, zeros))
    return matrix, {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}


def pack_quantized(outputs, inputs):
    groups = torch.randperm(inputs) // 32
    codes, scales, zeros, matrix = integers(outputs, inputs, groups)
    return matrix, {
        "weight_packed": words(codes),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T).T,
        "weight_shape": torch.tensor([outputs, inputs]),
        "weight_g_idx": groups.int(),
    }


def int8(outputs, inputs):
    codes, scales, zeros, matrix = integers(outputs, inputs, torch.zeros(inputs).long(), 8)
    codes, zeros = ((item - 128).to(torch.int8) for item in (codes, zeros))
    return matrix, {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}


def fp8(outputs, inputs, block=(48, 64), name="weight_scale_inv"):
    codes = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-outputs // block[0]), -(-inputs // block[1])).bfloat16() / 4
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    tensors = {"weight": codes, name: scales.squeeze() if scales.numel() == 1 else scales}
    return codes.float() * spread[:outputs, :inputs], tensors | {"input_scale": torch.ones(1)}


def fp8_blocks_of_modelopt(outputs, inputs):
    matrix, tensors = fp8(outputs, 3 * inputs, (128, 128), "weight_scale")
    return matrix, tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}


def nvfp4(outputs, inputs, name="weight", factor=("weight_scale_2", 1 / 32)):
    codes = torch.randint(16, (outputs, inputs))
    scales = torch.rand(outputs, inputs // 16).to(torch.float8_e4m3fn)
    return E2M1[codes] * scales.float().repeat_interleave(16, 1) / 32, {
        name: words(codes).view(torch.uint8),
        "weight_scale": scales,
        factor[0]: torch.tensor(factor[1]),
    }


def compressed(format, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


FORMATS = {
    "gptq": (GPTQ, gptq, {}),
    "gptq with a short last group": (GPTQ | {"group_size": 64}, gptq, {"size": 64}),
    "gptq with desc_act": (GPTQ, gptq, {"desc_act": True}),
    "gptq_v2": (GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, gptq, {"bits": 8, "less": 0}),
    "awq": ({"quant_method": "awq", "version": "GEMM"}, awq, {}),
    "pack-quantized": (compressed("pack-quantized", num_bits=4), pack_quantized, {}),
    "int8": (compressed("int-quantized", num_bits=8), int8, {}),
    "ragged blocks": ({"quant_method": "fp8", "weight_block_size": [48, 64]}, fp8, {}),
    "minimax": (
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [48, 64]},
        fp8,
        {},
    ),
    "blocks of modelopt": (
        {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": {"m": {"quant_algo": "FP8_PB_WO"}}},
        fp8_blocks_of_modelopt,
        {},
    ),
    "one scale": ({"quant_algo": "FP8"}, fp8, {"block": (999, 999), "name": "weight_scale"}),
    "nvfp4 of modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4, {}),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", num_bits=4, type="float"),
        nvfp4,
        {"name": "weight_packed", "factor": ("weight_global_scale", 32.0)},
    ),
}


def save(folder, tensors, **config):
    dense = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(dense, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | config))


def read_all(folder):
    repository = Repository(str(folder))
    dequantizer = Dequantizer("float32", EVERY_FORMAT)
    return stored_weights(repository, stored_files(repository), dequantizer)[0]


def save_matrix(folder, name, change=lambda tensors: None):
    torch.manual_seed(0)
    config, make, options = FORMATS[name]
    matrix, tensors = make(56, 96, **options)
    change(tensors)
    save(folder, {f"m.{n}": t for n, t in tensors.items()}, quantization_config=config)
    return matrix


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_is_the_same_packed_and_dequantized(tmp_path, name):
    expected, weight = save_matrix(tmp_path, name), read_all(tmp_path)["m.weight"]
    torch.testing.assert_close(weight.read(), expected)
    torch.testing.assert_close(from_packed(weight), expected)
    torch.testing.assert_close(from_packed(weights.sliced(weight, range(3, 53))), expected[3:53])


def test_the_experts_of_gpt_oss_stay_packed_once_transposed(tmp_path):
    codes, powers = torch.randint(16, (3, 8, 2, 32)), torch.randint(120, 130, (3, 8, 2))
    tensors = {"e_blocks": words(codes).view(torch.uint8), "e_scales": powers.to(torch.uint8)}
    save(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    expected, weight = (
        (E2M1[codes] * 2.0 ** (powers[..., None] - 127)).flatten(2),
        read_all(tmp_path)["e"],
    )
    assert torch.equal(weight.read(), expected.mT) and weight.packed is None
    assert torch.equal(from_packed(weights.transposed(weight)), expected)


@pytest.mark.parametrize(
    ("name", "flag"), [("gptq with desc_act", "gptq_marlin"), ("nvfp4 of modelopt", "modelopt")]
)
def test_a_model_with_layers_left_unquantized(tiny_model, tmp_path, name, flag):
    folder, (config, make, options) = shutil.copytree(tiny_model, tmp_path / "m"), FORMATS[name]
    reference, tensors = load_reference(tiny_model), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for module_name, module in reference.named_modules():
        if module_name.endswith("_proj") and not module_name.endswith("0.self_attn.k_proj"):
            module.weight.data, parts = make(*tensors.pop(f"{module_name}.weight").shape, **options)
            tensors |= {f"{module_name}.{end}": part for end, part in parts.items()}
    if flag == "modelopt":
        tensors["model.layers.0.self_attn.k_proj.k_bias"] = torch.ones(1)
        tensors["model.visual.of_another_format.weight"] = torch.ones(2, 2, dtype=torch.int8)
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
        config = None
    save(folder, tensors, quantization_config=config)
    with LLM(folder, platform="cpu", dtype="float32", quantization=flag) as llm:
        assert_matches(reference, llm.generate("Hello there", SCORED)[0], tolerance=1e-3)


@pytest.mark.slow
def test_awq_experts_stay_packed_on_two_simulated_gpus(tmp_path, capfd):
    sizes = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "head_dim": 16}
    save_tiny_model(tmp_path, "qwen3_moe", moe_intermediate_size=32, **sizes)
    (packed := tmp_path / "awq").mkdir()
    for path in tmp_path.glob("*.json"):
        shutil.copy(path, packed)
    dense = load_file(tmp_path / "model.safetensors")
    tensors = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight")]:
        dense[name], parts = awq(*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
    assert sum(".experts." in name and "qweight" in name for name in tensors) == 9
    save(tmp_path, dense)
    save(packed, tensors, quantization_config=FORMATS["awq"][0])
    limits = {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    where = {"platform": "cuda", "simulate": True, "tensor_parallel_size": 2}
    with LLM(packed, dtype="float32", **where, **limits) as llm:
        assert_matches(load_reference(tmp_path), llm.generate("Hi", SCORED)[0], tolerance=1e-3)
    assert "Dequantized" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", lambda t: t.pop("qzeros"), "have no m.qzeros"),
        ("gptq", lambda t: t.update(g_idx=t["g_idx"] + 1), "groups that have no scale"),
        ("gptq", lambda t: t.update(scales=t["scales"][:2]), r"m.qzeros as I32 \[3, 7\]"),
        ("awq", lambda t: t.update(qweight=t["qweight"].float()), "m.qweight as F32"),
        ("pack-quantized", lambda t: t["weight_shape"].add_(8), r"for a weight of \[64, 104\]"),
        ("ragged blocks", lambda t: t.pop("weight_scale_inv"), "F8_E4M3 without a scale"),
        ("ragged blocks", lambda t: t.update(weight=t["weight"][:8]), r"scale_inv as \[2, 2\]"),
        ("ragged blocks", lambda t: t.update(weight=t["weight"].half()), "m.weight as F16"),
        ("nvfp4", lambda t: t.pop("weight_global_scale"), "m.weight_scale as F8_E4M3"),
    ],
)
def test_tensors_that_do_not_fit_together_are_named(tmp_path, name, change, message):
    save_matrix(tmp_path, name, change)
    with pytest.raises(ModelError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "as bitsandbytes, which is not implemented"),
        ({"bits": 4, "group_size": 64}, "as mlx"),
        (GPTQ | {"bits": 3}, "GPTQ with bits = 3"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "GPTQ with bits = 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with version = 'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "quantization_config .* not valid"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        (compressed("marlin-24", num_bits=4), "format = 'marlin-24'"),
        (compressed("pack-quantized", num_bits=3), "weights = 'int3'"),
        (compressed("dense") | {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        (compressed("dense") | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("awq", "quantization_config .* not valid"),
    ],
)
def test_a_variant_is_refused_before_the_weights_are_downloaded(hub, tmp_path, config, message):
    settings = json.dumps({"model_type": "llama", "quantization_config": config}).encode()
    hub.commits = {OLD: {"config.json": settings, "model.safetensors": b"large"}}
    with pytest.raises(ModelError, match=message):
        LLM("some/model", platform="cpu", download_dir=tmp_path)
    assert hub.sent == ["config.json"]
