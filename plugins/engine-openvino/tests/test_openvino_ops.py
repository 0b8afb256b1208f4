"""Each operation against its torch reference."""

import typing

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import (
    Activation,
    Binary,
    EngineError,
    ExpertOps,
    LatentOps,
    Ops,
    PrimitiveOps,
    Unary,
    Weight,
)
from engine_openvino._ops import GraphOps

ROWS = np.array([4, 0, 0, 2], np.int32)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weight(*shape, dtype=torch.float32, factor=1, role=None):
    values = torch.from_numpy(random(*shape) * factor).to(dtype)
    return Weight(name="weight", shape=shape, read=lambda: values, role=role)


def vector(ops, size=48):
    return ops.constant(weight(size, dtype=torch.bfloat16))


def rope(ops, x, width, which):
    halves = random(5, width // 2).clip(-3, 3)
    angles = torch.from_numpy(np.tile(halves, 2))
    cos, sin = (
        ops.constant(Weight(name="table", shape=(5, width), read=read))
        for read in (angles.cos, angles.sin)
    )
    return ops.rope(*ops.split_heads(x, (2, 1), 16), cos, sin)[which]


def experts(ops, x, y, role, renormalize):
    gate_up = ops.constant(weight(6, 32, 48, factor=0.1, role=role))
    down = ops.constant(weight(6, 48, 16, factor=0.1, role=role))
    return ops.experts(x, ops.narrow(y, 0, 6), gate_up, down, 2, renormalize, "silu")


def heads(ops, x):
    return ops.reshape(x, (3, 16))


CASES = {
    "embedding": lambda ops, x, y, rows: ops.embedding(rows, ops.matrix(weight(7, 48))),
    "embedding-bfloat16": lambda ops, x, y, rows: ops.embedding(
        rows, ops.matrix(weight(7, 48, dtype=torch.bfloat16))
    ),
    "linear-bias": lambda ops, x, y, rows: ops.linear(x, ops.matrix(weight(9, 48)), vector(ops, 9)),
    "rms_norm": lambda ops, x, y, rows: ops.rms_norm(x, vector(ops), 0.1),
    "rms_norm-heads": lambda ops, x, y, rows: ops.rms_norm(
        ops.split_heads(x, (2, 1), 16)[0], vector(ops, 16), 0.1
    ),
    "add_rms_norm-normed": lambda ops, x, y, rows: ops.add_rms_norm(x, y, vector(ops), 0.1)[0],
    "add_rms_norm-sum": lambda ops, x, y, rows: ops.add_rms_norm(x, y, vector(ops), 0.1)[1],
    "layer_norm": lambda ops, x, y, rows: ops.layer_norm(
        x, vector(ops), ops.constant(weight(48, factor=2)), 0.1
    ),
    "split_heads": lambda ops, x, y, rows: ops.split_heads(x, (1, 3, 2), 8)[1],
    "rope-q": lambda ops, x, y, rows: rope(ops, x, 16, 0),
    "rope-k": lambda ops, x, y, rows: rope(ops, x, 16, 1),
    "rope-partial": lambda ops, x, y, rows: rope(ops, x, 4, 0),
    "add": lambda ops, x, y, rows: ops.add(x, y),
    "scale": lambda ops, x, y, rows: ops.scale(x, 0.3),
    "softcap": lambda ops, x, y, rows: ops.softcap(x, 1.5),
    "take_rows": lambda ops, x, y, rows: ops.take_rows(x, rows),
    "take_rows-constant": lambda ops, x, y, rows: ops.take_rows(ops.constant(weight(5, 6)), rows),
    "to_float32": lambda ops, x, y, rows: ops.to_float32(x),
    "to_activation_dtype": lambda ops, x, y, rows: ops.to_activation_dtype(x),
    "reshape": lambda ops, x, y, rows: ops.reshape(heads(ops, x), (8, 6)),
    "narrow": lambda ops, x, y, rows: ops.narrow(x, 5, 9),
    "narrow-heads": lambda ops, x, y, rows: ops.reshape(ops.narrow(heads(ops, x), 4, 12), (36,)),
    "concat": lambda ops, x, y, rows: ops.concat([heads(ops, x), ops.reshape(y, (3, 16))]),
    "unary-softplus-large": lambda ops, x, y, rows: ops.unary(ops.scale(x, 100), "softplus"),
    "binary-number": lambda ops, x, y, rows: ops.binary(x, 2, "minimum"),
    "binary-constant": lambda ops, x, y, rows: ops.binary(
        heads(ops, x), ops.float32_constant(weight(3, 1)), "multiply"
    ),
    "sum": lambda ops, x, y, rows: ops.binary(x, ops.sum(y), "add"),
    "softmax": lambda ops, x, y, rows: ops.softmax(heads(ops, x)),
    "top_k_mask": lambda ops, x, y, rows: ops.top_k_mask(x, 7),
    "top_k_mask-heads": lambda ops, x, y, rows: ops.top_k_mask(heads(ops, x), 2),
    "top_k_mask-ties": lambda ops, x, y, rows: ops.sum(ops.top_k_mask(ops.scale(x, 0), 7)),
    "experts": lambda ops, x, y, rows: experts(ops, x, y, "experts", True),
    "experts-plain": lambda ops, x, y, rows: experts(ops, x, y, None, False),
    "head_linear": lambda ops, x, y, rows: ops.head_linear(
        heads(ops, x), ops.head_matrices(weight(3, 10, 16))
    ),
}
for kind in typing.get_args(Unary):
    CASES[f"unary-{kind}"] = lambda ops, x, y, rows, k=kind: ops.unary(
        ops.binary(x, x, "multiply") if k in ("log", "rsqrt") else x, k
    )
for kind in typing.get_args(Binary):
    CASES[f"binary-{kind}"] = lambda ops, x, y, rows, k=kind: ops.binary(x, y, k)
for kind in typing.get_args(Activation):
    CASES[f"activation-{kind}"] = lambda ops, x, y, rows, k=kind: ops.activation(x, k)
    CASES[f"gated_activation-{kind}"] = lambda ops, x, y, rows, k=kind: ops.gated_activation(x, k)
for stored in (torch.float32, torch.float16, torch.bfloat16):
    CASES[f"linear-{stored}"] = lambda ops, x, y, rows, stored=stored: ops.linear(
        x, ops.matrix(weight(40, 48, dtype=stored)), None
    )


@pytest.mark.parametrize("name", CASES)
def test_op_matches_reference(name, platform, configure):
    config, case = configure(), CASES[name]
    inputs = random(5, 48) * 2, random(6, 48)[:5], ROWS
    step = platform.create_compiler(config).compile(
        lambda *nodes: case(GraphOps(config), *nodes), inputs, None, config.cache_dir
    )
    expected = case(sdk.TorchOps(sdk.TorchDevice(config)), *map(torch.from_numpy, inputs))
    np.testing.assert_allclose(step(*inputs), expected.numpy(), rtol=1e-5, atol=2e-5, strict=True)


def test_every_op_of_the_contract_has_a_case():
    protocols = Ops, ExpertOps, PrimitiveOps, LatentOps
    declared = {name for ops in protocols for name in vars(ops) if not name.startswith("_")}
    placing = {"constant", "matrix", "float32_constant", "head_matrices"}
    assert declared == {name.split("-")[0] for name in CASES} | placing


def test_a_matrix_that_overflows_float16_is_refused(configure):
    with pytest.raises(EngineError, match="--dtype float32"):
        GraphOps(configure("float16")).matrix(weight(4, 4, factor=1e6))


@pytest.mark.parametrize(
    ("quantization", "shape", "role", "least", "most"),
    [
        ("int8", (40, 128), None, 0.001, 0.01),
        ("int4", (40, 128), None, 0.03, 0.12),
        ("int4", (41, 48), None, 0.03, 0.12),
        ("int4", (40, 50), None, 0.001, 0.01),  # No group size divides the width.
        ("int4", (96, 128), None, 0.03, 0.12),  # As many rows as the vocabulary has tokens.
        ("int4", (96, 128), "embedding", 0.001, 0.01),
        ("int4", (96, 128), "head", 0.001, 0.01),
        ("int4", (8, 128), "router", -1, 1e-6),
    ],
)
def test_rounding_loses_what_its_bits_must(
    platform, configure, quantization, shape, role, least, most
):
    config, matrix = configure(quantization=quantization), weight(*shape, role=role)
    ops, identity = GraphOps(config), np.eye(shape[1], dtype=np.float32)
    step = platform.create_compiler(config).compile(
        lambda x: ops.linear(x, ops.matrix(matrix), None), (identity,), None, config.cache_dir
    )
    exact = matrix.read().numpy().T
    assert least < np.linalg.norm(step(identity) - exact) / np.linalg.norm(exact) < most
