"""Weights that are stored quantized: their results, and the types that the kernels hold."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.contract import PackedFormat, PackedRows, PackedValues, Weight

WIDTH = 768
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored(codes, group_size, **fields):
    return PackedFormat(codes=codes, group_size=group_size, scale_type="float32", **fields)


# Each with the type of its codes in a kernel.
FORMATS = {
    "Q4_0": (stored("uint4", 32), "i4"),
    "Q5_0": (stored("uint5", 32), "i8"),
    "Q8_0": (stored("uint8", 32), "i8"),
    "Q4_K": (stored("uint4", 32, shift="offsets", super_group_size=256), "u4"),
    "Q5_K": (stored("uint5", 32, shift="offsets", super_group_size=256), "u8"),
    "Q6_K": (stored("uint6", 16, super_group_size=256), "i8"),
    "AWQ": (stored("uint4", 128, shift="zero_points"), "u4"),
    "GPTQ": (stored("uint4", 128, shift="zero_points", permuted=True), "u4"),
    "int8 by rows": (stored("uint8", WIDTH, shift="zero_points"), "u8"),
    "int4 by rows": (stored("uint4", WIDTH), "i4"),
    "odd groups": (stored("uint4", 48, shift="offsets"), "u4"),
    "large groups": (stored("uint8", 384), "i8"),
    "MXFP4": (stored("e2m1", 32), "f4e2m1"),
    "NVFP4": (stored("e2m1", 16, super_group_size=WIDTH), "f4e2m1"),
}


def random_run(format, rows, seed):
    """Packed rows, and their values by the contract's formula."""
    rng, size = np.random.default_rng(seed), format.group_size
    levels = 16 if format.codes == "e2m1" else 2 ** int(format.codes[-1])
    groups = rows, WIDTH // size
    arrays = {
        "codes": rng.integers(0, levels, (rows, WIDTH), np.uint8),
        "scales": rng.integers(-4, 5, groups).astype(np.float32) / levels,  # Some are 0.
    }
    if format.shift == "zero_points":
        arrays["zero_points"] = rng.integers(0, levels, groups, np.uint8)
    if format.shift == "offsets":
        arrays["offsets"] = rng.standard_normal(groups, np.float32)
    if format.super_group_size:
        for name in {"scales", "offsets"} & arrays.keys():
            shape = rows, WIDTH // format.super_group_size
            arrays[f"super_{name}"] = np.random.default_rng(len(name)).random(shape, np.float32)
    order = rng.permutation(WIDTH).astype(np.int32) if format.permuted else None

    def wide(name, default):
        return arrays[name].repeat(WIDTH // arrays[name].shape[1], 1) if name in arrays else default

    codes = arrays["codes"].astype(float)
    if format.codes == "e2m1":
        codes = E2M1[arrays["codes"]]
    elif format.shift != "offsets":
        codes -= wide("zero_points", levels // 2)
    values = codes * wide("scales", 1) * wide("super_scales", 1)
    values += wide("offsets", 0) * wide("super_offsets", 1)

    def read(start, stop):
        parts = {name: array[start:stop] for name, array in arrays.items()}
        return PackedValues(format=format, input_order=order, **parts)

    run = PackedRows(format=format, rows=rows, read=read)
    return run, values if order is None else values[:, order.argsort()]


def packed(names, *shape, role=None):
    """A weight of equally long runs that cannot be read otherwise, and its values."""
    rows = int(np.prod(shape)) // len(names)
    pairs = [random_run(FORMATS[name][0], rows, seed) for seed, name in enumerate(names)]
    runs, values = zip(*pairs, strict=True)
    weight = Weight(name="packed", shape=(*shape, WIDTH), read=None, role=role, packed=runs)
    return weight, np.concatenate(values).reshape(weight.shape)


def activations(tokens):
    return np.random.default_rng(tokens).standard_normal((tokens, WIDTH), np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=3e-6 * np.abs(expected).max())


@pytest.fixture(autouse=True)
def several_reads(monkeypatch):
    monkeypatch.setattr("engine_openvino._packed._CODES_PER_READ", 7 * WIDTH)


MIXED = ["Q4_K", "Q4_K", "Q6_K", "GPTQ", "GPTQ", "MXFP4"]
CASES = [[name] for name in FORMATS] + [MIXED]


def types(names):
    return sorted(FORMATS[name][1] for name in (names[1:] if names == MIXED else names))


def test_all_these_formats_are_declared(configure):
    (support,) = configure().capabilities.packed
    assert all(support.covers(format) for format, _ in FORMATS.values())


@pytest.mark.parametrize("names", CASES, ids="+".join)
def test_a_matrix_stays_packed(names, configure, compiled, kernels):
    weight, values = packed(names, 78)
    step = compiled(
        configure(), lambda ops, x: ops.linear(x, ops.matrix(weight), None), activations(1)
    )
    for x in map(activations, (1, 3, 70)):
        assert_close(step(x), x @ values.T)
    assert sorted(held for _, held in kernels(step)) == types(names)


@pytest.mark.parametrize("names", CASES, ids="+".join)
def test_a_tied_embedding_stays_packed(names, configure, compiled, kernels):
    weight, values = packed(names, 78, role="embedding")

    def graph(ops, ids):
        matrix = ops.matrix(weight)
        x = ops.embedding(ids, matrix)
        return ops.concat([x, ops.scale(ops.linear(x, matrix, None), 1 / WIDTH)])

    ids = np.arange(78, dtype=np.int32)[::-1].copy()
    step = compiled(configure(), graph, ids)
    assert_close(step(ids), np.hstack([values[ids], values[ids] @ values.T / WIDTH]))
    expected = sorted(held.replace("f4e2m1", "i8") for held in types(names) * 2)
    assert sorted(held for _, held in kernels(step)) == expected


@pytest.mark.parametrize("names", [*CASES, ["Q4_K"] * 8], ids="+".join)
def test_experts_stay_packed(names, configure, compiled, kernels):
    weight, values = packed(names, 4, 48, role="experts")

    def graph(ops, x, shares):
        x, routing = ops.dispatch(x, shares, 2)
        x = ops.expert_linear(x, routing, ops.expert_matrices(weight), None)
        return ops.combine(x, routing)

    step, rng = None, np.random.default_rng(0)
    for tokens in (1, 1, 30, 2, 1):
        x = activations(tokens)
        shares = rng.permuted(np.tile(np.float32([0, 0, 0.3, 0.7]), (tokens, 1)), axis=1)
        step = step or compiled(configure(), graph, x, shares)
        assert_close(step(x, shares), np.einsum("te,eot->to", shares, values @ x.T))
    assert {held for _, held in kernels(step)} == set(types(names))


@pytest.mark.parametrize(
    ("name", "quantization", "held_as"),
    [("Q4_0", "int4", "i4"), ("Q4_0", "int8", "i4"), ("Q8_0", "int4", "u4")],
)
def test_only_fewer_bits_round_again(name, quantization, held_as, configure, compiled, kernels):
    weight, values = packed([name], 16)
    weight = replace(weight, read=lambda: torch.from_numpy(values).float())
    config = configure(quantization=quantization)
    step = compiled(config, lambda ops, x: ops.linear(x, ops.matrix(weight), None), activations(1))
    assert kernels(step) == [("FullyConnected", held_as)]


@pytest.mark.parametrize("names", CASES, ids="+".join)
def test_each_format_takes_rounded_activations(names, configure, compiled):
    """Only a CPU with VNNI rounds them."""
    weight, values = packed(names, 78)
    config = configure("float16", quantization="int8")
    step = compiled(config, lambda ops, x: ops.linear(x, ops.matrix(weight), None), activations(1))
    for x in map(activations, (1, 70)):
        assert np.linalg.norm(step(x) - x @ values.T) < 0.015 * np.linalg.norm(x @ values.T)
