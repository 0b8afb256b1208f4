"""Each function quantizes a saved model in place, and returns the tool's dequantized model."""

import json
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from format_tools.originals import original, record
from support.models import load_reference

# Left unquantized, as one part of a fused matrix.
SKIPPED = "model.layers.1.self_attn.k_proj"


def compressed_tensors(folder, model, preset):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head", SKIPPED]
    )
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        # Calibration is llm-compressor's part. This is its plainest kind, by the extremes.
        weight, global_scale = module.weight, None
        if hasattr(module, "weight_global_scale"):
            global_scale = generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data = global_scale
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        scale, zero = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, global_scale
        )
        module.weight_scale.data = scale.view(module.weight_scale.shape).float()
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero.view(module.weight_scale.shape)
        for name in ("input_scale", "input_global_scale"):
            if hasattr(module, name):
                getattr(module, name).data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    plain = load_reference(folder)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    # It would dequantize FP4 to bfloat16, which alone moves logprobs by more than the tolerance.
    in_float32 = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", in_float32):
        compressor.decompress_model(model)
    # Into a plain model, since this one would round its activations too.
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain


def block_fp8(folder, model, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", SKIPPED], **settings)
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(weight):
        parts = Fp8Quantize(quantizer).convert({".weight": weight})
        restored = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        return parts, restored

    return _by_matrix(folder, config.to_dict(), convert)


def gptq(folder, model, bits=4, sym=True, desc_act=False):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def convert(weight):
        outputs, inputs = weight.shape
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        scales, zeros = _grid(weight[:, order], bits, sym)
        # Its packer takes groups that are contiguous, or of one input: each gets its group's.
        g_idx = (order.argsort() // 64).int()
        by_input, by_group = (
            QuantLinear(bits, n, inputs, outputs, True, g_idx=True) for n in (1, 64)
        )
        by_input.pack(_linear(weight), scales[:, g_idx], zeros[:, g_idx])
        by_group.pack(_linear(weight[:, order]), scales, zeros)
        by_group.qweight, by_group.g_idx = by_input.qweight, g_idx
        parts = {f".{name}": tensor.clone() for name, tensor in by_group.state_dict().items()}
        if not desc_act:  # With it, its product fails for more outputs than inputs.
            del by_group.g_idx
        return parts, by_group.float()(torch.eye(inputs)).T

    config = {"bits": bits, "group_size": 64, "sym": sym, "desc_act": desc_act}
    return _by_matrix(folder, {"quant_method": "gptq", **config}, convert)


def awq(folder, model):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    def convert(weight):
        scales, zeros = (item.T.contiguous() for item in _grid(weight, 4, sym=False))
        layer = WQLinear_GEMM.from_linear(_linear(weight), 4, 64, scales=scales, zeros=zeros)
        restored = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64)
        return {f".{name}": tensor for name, tensor in layer.state_dict().items()}, restored.T

    config = {"bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    return _by_matrix(folder, {"quant_method": "awq", **config}, convert)


def modelopt(folder, model, algorithm, in_config_json):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    plain = load_reference(folder).requires_grad_(False)

    def calibrate(model):
        model(torch.arange(32)[None])

    mtq.quantize(model, getattr(mtq, f"{algorithm}_DEFAULT_CFG"), calibrate)
    (folder / "model.safetensors").unlink()
    export_hf_checkpoint(model, torch.float32, export_dir=folder)
    if not in_config_json:
        _edit_config(folder, None)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in plain.state_dict().items():
        stored, scale = tensors[name], tensors.get(f"{name}_scale")
        if scale is not None and algorithm == "FP8":
            stored = from_quantized_weight(stored, scale, "fp8", torch.float32)
        elif scale is not None:
            stored = NVFP4QTensor(weight.shape, torch.float32, stored).dequantize(
                scale=scale, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        weight.copy_(stored)
    return plain


def mxfp4(folder, model):
    """OpenAI's quantizer needs a GPU. ModelOpt's writes gpt-oss too, and transformers reads it."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = dict(model.state_dict())
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            rows = tensors.pop(name).mT.contiguous()
            packed, scales = MXFP4QTensor.quantize(rows, 32)
            blocks = packed._quantized_data.view(*rows.shape[:2], -1, 16)
            scales = scales.view(blocks.shape[:-1])
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, folder / "model.safetensors")
    _edit_config(folder, {"quant_method": "mxfp4"})
    return model


def _by_matrix(folder, config, convert):
    """`convert` gives a matrix's tensors by the ends of their names, and what they stand for."""
    path, quantized, restored = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(path).items():
        module = name.removesuffix(".weight")
        parts, restored[name] = {name.removeprefix(module): tensor.clone()}, tensor.clone()
        if module.endswith("_proj") and module != SKIPPED:
            parts, restored[name] = convert(tensor)
        quantized |= {module + end: part.contiguous() for end, part in parts.items()}
    save_file({name: tensor.contiguous() for name, tensor in restored.items()}, path)
    model = load_reference(folder)
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    path.unlink()
    save_file(quantized, path)
    _edit_config(folder, config)
    return model


def _grid(weight, bits, sym):
    """Scales and zero points for groups of 64, by their extremes."""
    groups, top = weight.unflatten(1, (-1, 64)), 2**bits - 1
    high = groups.abs().amax(-1) if sym else groups.amax(-1)
    low = -high if sym else groups.amin(-1)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round()
    return scales, zeros


def _linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def _edit_config(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


CASES = {
    **{
        f"compressed-tensors-{preset}": ("llama", partial(compressed_tensors, preset=preset))
        for preset in (
            *("W4A16", "W4A16_ASYM", "W8A16", "W8A8"),
            *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16"),
        )
    },
    "block-fp8": ("qwen3_moe", block_fp8),
    "block-fp8-ue8m0": ("qwen3", partial(block_fp8, scale_fmt="ue8m0")),
    "awq": ("qwen2", awq),
    "gptq": ("qwen3_moe", gptq),
    "gptq-desc_act": ("llama", partial(gptq, sym=False, desc_act=True)),
    "gptq-8-bit": ("phi3", partial(gptq, bits=8, sym=False)),
    "modelopt-FP8": ("llama", partial(modelopt, algorithm="FP8", in_config_json=True)),
    "modelopt-NVFP4": ("llama", partial(modelopt, algorithm="NVFP4", in_config_json=False)),
    "mxfp4": ("gpt_oss", mxfp4),
}


def write_all(output):
    for name, (model_type, quantize) in CASES.items():
        folder = output / name
        record(quantize(folder, original(folder, model_type)), folder)
