"""Quantized weights and experts against plain torch: on a GPU, or with TRITON_INTERPRET=1.

test_triton_weights.py runs these in a process of their own.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import Bucket, PackedFormat, PackedRows, PackedValues, Weight, WeightSize
from engine_triton import _ops, _packing
from engine_triton._formats import weight_bytes
from engine_triton._graphs import DeviceGraphs, RerunGraph
from engine_triton._ops import TritonOps

sys.path.append(str(Path(__file__).parent))
from kernel_checks import SIMULATED, assert_near, device_of, random

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(256).byte().view(torch.float8_e4m3fn).float()
LEVELS = {
    "uint4": torch.arange(16.0),
    "uint8": torch.arange(256.0),
    "e2m1": torch.cat([E2M1, -E2M1]),
    "e4m3": E4M3,
}
SCALE_TYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


def format_of(codes, group_size, scale_type, **more):
    return PackedFormat(codes=codes, group_size=group_size, scale_type=scale_type, **more)


GPTQ = format_of("uint4", 128, "float16")
AWQ = format_of("uint4", 128, "float16", shift="zero_points")
DESC_ACT = format_of("uint4", 64, "bfloat16", shift="zero_points", permuted=True)
MXFP4 = format_of("e2m1", 32, "e8m0")
BLOCK_FP8 = format_of("e4m3", 128, "float32")
# With their inputs. Those that end within a block are as in gpt-oss, or on some ranks.
FORMATS = {
    "GPTQ": (GPTQ, 256),
    "AWQ": (AWQ, 256),
    "desc_act": (DESC_ACT, 192),
    "groups of 96": (replace(AWQ, group_size=96), 288),
    "groups of 256": (format_of("uint8", 256, "bfloat16", shift="zero_points"), 512),
    "two levels of scales": (format_of("uint8", 32, "int8", super_group_size=128), 256),
    "block FP8": (BLOCK_FP8, 256),
    "FP8 by rows": (format_of("e4m3", 224, "float32"), 224),
    "MXFP4": (MXFP4, 160),
    "MXFP4 on 4 ranks": (replace(MXFP4, group_size=16), 144),
    "NVFP4": (format_of("e2m1", 16, "e4m3", super_group_size=144), 144),
}


def stored(format, rows, inputs):
    """A run with random codes, and its values."""
    levels, groups = LEVELS[format.codes], (rows, inputs // format.group_size)
    valid = levels.isfinite().nonzero().flatten()
    fields = {"codes": valid[torch.randint(len(valid), (rows, inputs))].byte()}
    size = 1 / levels[valid].std() / inputs**0.5
    scales, factor = torch.rand(groups) + 0.5, 1.0
    if format.super_group_size:
        fields["super_scales"] = (
            size / 50 * (torch.rand(rows, inputs // format.super_group_size) + 1)
        )
        factor, size = fields["super_scales"].repeat_interleave(format.super_group_size, 1), 30
    if format.scale_type != "e8m0":
        scales[::2] *= -1
    kind = SCALE_TYPES.get(format.scale_type) or getattr(torch, format.scale_type)
    fields["scales"] = (scales * size).to(kind).float()
    zero = torch.full(groups, len(levels) // 2 * format.codes.startswith("uint"))
    if format.shift == "zero_points":
        zero = fields["zero_points"] = torch.randint(len(levels), groups).byte()
    zero, scales = (x.repeat_interleave(format.group_size, 1) for x in (zero, fields["scales"]))
    values = (levels[fields["codes"].long()] - zero) * scales * factor
    order = np.random.default_rng(rows).permutation(inputs).astype(np.int32)
    if format.permuted:
        values = values[:, order.argsort()]

    def read(start, stop):
        arrays = {name: each[start:stop].numpy() for name, each in fields.items()}
        return PackedValues(format=format, input_order=order if format.permuted else None, **arrays)

    return PackedRows(format=format, rows=rows, read=read), values


def weight_of(device, shape, *runs, role=None, readable=False):
    """Of runs from `stored`, and its values on the device."""
    values = torch.cat([values for _, values in runs]).view(shape)

    def read():
        assert readable, "It was dequantized."
        return values

    weight = Weight(name="w", shape=shape, read=read, role=role, packed=tuple(r for r, _ in runs))
    return weight, values.to(device.torch_device)


def ops_of(dtype="float16", quantization=None):
    device = device_of(dtype)
    device.config = replace(device.config, quantization=quantization)
    return TritonOps(device)


def check_linear(ops, weight, values, tokens):
    x, bias = random(ops.device, tokens, weight.shape[1]), random(ops.device, weight.shape[0])
    found = ops.linear(x, ops.matrix(weight), bias)
    assert_near(ops.device, found, x.float() @ values.T + bias)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_keeps_its_values(name, monkeypatch):
    monkeypatch.setattr(_packing, "_CHUNK_VALUES", 4000)
    (format, inputs), ops = FORMATS[name], ops_of("float32")
    weight, values = weight_of(ops.device, (32, inputs), stored(format, 32, inputs))
    # So many tokens take the dequantized copy, and these give each value of it back.
    identity = torch.eye(max(inputs, 257), inputs, device=values.device)
    found = ops.linear(identity, ops.matrix(weight), None)[:inputs].T
    torch.testing.assert_close(found, values, rtol=1e-6, atol=1e-7)
    check_linear(ops, weight, values, 2)


@pytest.mark.parametrize(
    ("dtype", "tokens"), [("bfloat16", 1), ("float16", 17), ("bfloat16", 130), ("float16", 257)]
)
def test_each_tile_with_split_inputs(dtype, tokens, monkeypatch):
    monkeypatch.setattr(_ops, "SCRATCH_VALUES", 1)
    ops = ops_of(dtype)
    check_linear(ops, *weight_of(ops.device, (136, 1056), stored(MXFP4, 136, 1056)), tokens)


def test_runs_of_several_formats_and_input_orders():
    ops = ops_of()
    # Equal numbers of rows get equal orders.
    sizes = [(DESC_ACT, 8), (DESC_ACT, 8), (DESC_ACT, 24), (BLOCK_FP8, 5)]
    weight, values = weight_of(ops.device, (45, 128), *(stored(*each, 128) for each in sizes))
    assert [run.matrix.shape[0] for run in ops.matrix(weight).runs] == [16, 24, 5]
    check_linear(ops, weight, values, 3)


def test_a_ranks_part_of_an_embedding():
    ops = ops_of()
    weight, values = weight_of(ops.device, (40, 160), stored(MXFP4, 40, 160), role="embedding")
    ids = torch.tensor([139, 99, 100, 140], dtype=torch.int32, device=values.device)
    expected = torch.stack([values[39], 0 * values[0], values[0], 0 * values[0]])
    assert_near(ops.device, ops.embedding_shard(ids, ops.matrix(weight), 100), expected)


def held_bytes(matrix):
    return sum(part.nbytes for run in matrix.runs for part in run.matrix if torch.is_tensor(part))


@pytest.mark.parametrize(
    ("quantization", "format", "role", "bits"),
    [
        ("int4", None, None, 4),
        ("int4", None, "head", 8),
        ("int8", None, None, 8),
        ("int4", BLOCK_FP8, None, 4),
        ("int8", BLOCK_FP8, None, None),
        ("int4", GPTQ, None, None),
    ],
)
def test_rounding_at_load_and_its_estimate(quantization, format, role, bits):
    ops, shape = ops_of("float32", quantization), (8, 256 if format else 224)
    run = stored(format or FORMATS["FP8 by rows"][0], *shape)
    weight, values = weight_of(ops.device, shape, run, role=role, readable=not format)
    matrix = ops.matrix(weight if format else replace(weight, packed=None))
    found = ops.embedding(torch.arange(8, dtype=torch.int32, device=values.device), matrix)
    error, widths = (found - values).abs().amax(1), values.amax(1) - values.amin(1)
    half_a_step = widths / (2**bits - 1) / 2 if bits else 0
    assert ((half_a_step / 2 <= error) & (error <= half_a_step * 1.01 + 1e-7)).all()
    stored_bits = {None: None, BLOCK_FP8: 8.25, GPTQ: 4.125}[format]
    size = WeightSize(shape=shape, is_matrix=True, role=role, packed_bits=stored_bits)
    assert weight_bytes(ops.device.config, [size]) == held_bytes(matrix)


def test_a_router_is_not_rounded():
    values = torch.randn(4, 128)
    weight = Weight(name="w", shape=(4, 128), read=lambda: values, role="router")
    assert ops_of("float32", "int4").matrix(weight).cpu().equal(values)


def experts_of(ops, format, count, width, inner):
    """The gate-and-up and the down stacks as the ops hold them, and their values."""
    shapes = (count, 2 * inner, width), (count, width, inner)
    runs = [stored(format or MXFP4, math.prod(shape[:2]), shape[2]) for shape in shapes]
    pairs = [
        weight_of(ops.device, shape, run, role="experts", readable=not format)
        for shape, run in zip(shapes, runs, strict=True)
    ]
    placed = [ops.constant(w if format else replace(w, packed=None)) for w, _ in pairs]
    return placed, [values for _, values in pairs]


@pytest.mark.parametrize(
    ("format", "tokens"), [(AWQ, 2), (BLOCK_FP8, 20), (MXFP4, 140), (None, 140)]
)
def test_one_graph_of_experts_serves_any_routing(format, tokens):
    ops = ops_of()
    device, settings = ops.device, (2, True, "silu")
    stacks, values = experts_of(ops, format, 3, 128, 128)
    compiler = sdk.GraphCompiler(RerunGraph if SIMULATED else DeviceGraphs().new_graph)
    bucket = Bucket(sequences=tokens, query_len=1, context_len=1, logit_rows=tokens)
    x, logits = random(device, tokens, 128) / 2, random(device, tokens, 3)
    logits[:, 0] += 1

    def step(x, logits):
        return ops.experts(x, logits, *stacks, *settings)

    # Recording runs it twice more, which shows nothing in simulation.
    replay = step if SIMULATED else compiler.compile(step, (-x, -logits), bucket, Path())
    expected = sdk.TorchOps(device).experts(x.float(), logits.float(), *values, *settings)
    assert_near(device, replay(x, logits), expected)


def test_packed_experts_with_biases_and_split_inputs():
    ops, shape = ops_of("bfloat16"), (3, 24, 1024)
    weight, values = weight_of(ops.device, shape, stored(MXFP4, 72, 1024), role="experts")
    x, bias = random(ops.device, 2, 1024), random(ops.device, 3, 24)
    weights = torch.tensor([[0.5, 0, 0.25], [0, 1, 0]], device=x.device)
    rows, routing = ops.dispatch(x, weights, 2)
    found = ops.expert_linear(rows, routing, ops.expert_matrices(weight), bias)
    expected = torch.einsum("te,eto->to", weights, x.float() @ values.mT + bias[:, None])
    assert_near(ops.device, ops.combine(found, routing), expected)


def test_experts_with_input_orders_are_dequantized():
    ops, runs = ops_of("float32"), [stored(DESC_ACT, rows, 64) for rows in (3, 5)]
    weight, values = weight_of(ops.device, (2, 4, 64), *runs, role="experts", readable=True)
    assert ops.expert_matrices(weight).equal(values)


@pytest.mark.parametrize(("tokens", "count", "top_k"), [(8, 128, 8), (9, 128, 8), (3, 300, 10)])
def test_routing_sorts_rows_by_expert(tokens, count, top_k):
    ops = ops_of("float32")
    weights = random(ops.device, tokens, count).abs()
    _, routing = ops.dispatch(random(ops.device, tokens, 8), weights, top_k)
    largest, chosen = weights.topk(top_k)
    assert routing.weights.equal(largest)
    assert sorted(routing.order.tolist()) == list(range(tokens * top_k))
    every = torch.arange(count, device=chosen.device)
    assert routing.starts[0] == 0
    assert chosen.flatten()[routing.order].equal(every.repeat_interleave(routing.starts.diff()))


@pytest.mark.skipif(not SIMULATED, reason="only the interpreter tells what a kernel reads")
@pytest.mark.parametrize("format", [None, AWQ], ids=["unquantized", "AWQ"])
def test_a_decode_step_reads_each_chosen_expert_once_and_no_other(format, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    ops, logits = ops_of(), torch.randn(2, 128).half()
    stacks, _ = experts_of(ops, format, 128, 128, 128)
    # Seven experts are the same for both tokens.
    logits[:, 120:127], logits[0, 3], logits[1, 64] = 9, 8, 8
    addresses, load = [], InterpreterBuilder.create_masked_load

    def counted(self, pointers, mask, *rest):
        addresses.append(pointers.data[mask.data].astype(np.int64))
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    ops.experts(random(ops.device, 2, 128), logits, *stacks, 8, True, "silu")
    read = torch.from_numpy(np.concatenate(addresses))
    for stack in stacks:
        # With one block of inputs, this holds one expert after the other.
        held = stack.words if format else stack
        offsets = read[(held.data_ptr() <= read) & (read < held.data_ptr() + held.nbytes)]
        places = (offsets - held.data_ptr()) // held.itemsize
        expected = torch.zeros(128, held.numel() // 128, dtype=torch.int64)
        expected[[3, 64, *range(120, 127)]] = 1
        assert places.bincount(minlength=held.numel()).equal(expected.flatten())
