"""However a quantized weight is cut and joined, its packed form is true or is dropped."""

import math
import random

import gguf
import numpy as np
import pytest
import torch

from engine.contract import PackedFormat, PackedRows, PackedSupport, PackedValues
from engine.models.checkpoints import weights
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.gguf.blocks import as_weight
from engine.models.checkpoints.gguf.header import StoredTensor

from support.gguf_files import random_blocks
from support.packed import EVERY_FORMAT, from_packed

PACKED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
PACKED += ["Q3_K", "IQ4_NL", "IQ4_XS"]
UNPACKED = ["F32", "F16", "BF16", "Q2_K"]


@pytest.fixture
def stored(tmp_path):
    def make(type_name, shape, kept=EVERY_FORMAT, dtype="float32"):
        """A weight, and what the `gguf` package makes of it."""
        seed, type = len(list(tmp_path.iterdir())), gguf.GGMLQuantizationType[type_name]
        raw, path = random_blocks(type_name, shape, seed), tmp_path / str(seed)
        raw.tofile(path)
        tensor = StoredTensor(path=path, name="w", type=type, shape=shape, offset=0)
        return as_weight(tensor, Dequantizer(dtype, kept)), torch.tensor(gguf.dequantize(raw, type))

    return make


def permuted(shape, seed):
    """With zero points and an input order, as GPTQ has them."""
    generator, rows, width = np.random.default_rng(seed), math.prod(shape[:-1]), shape[-1]
    format = PackedFormat(
        codes="uint4", group_size=64, scale_type="float32", shift="zero_points", permuted=True
    )
    arrays = {
        "codes": generator.integers(0, 16, (rows, width), np.uint8),
        "scales": generator.random((rows, width // 64), np.float32),
        "zero_points": generator.integers(0, 16, (rows, width // 64), np.uint8),
    }
    order = generator.permutation(width).astype(np.int32)

    def read(start, stop):
        own = {name: array[start:stop] for name, array in arrays.items()}
        return PackedValues(format=format, input_order=order, **own)

    run = PackedRows(format=format, rows=rows, read=read)
    weight = Dequantizer("float32", EVERY_FORMAT).weight("w", shape, (run,))
    return weight, from_packed(weight)


def assert_true(weight, expected):
    assert weight.shape == expected.shape
    torch.testing.assert_close(weight.read().float(), expected, rtol=1e-6, atol=1e-7)
    if weight.packed:
        torch.testing.assert_close(from_packed(weight), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("type_name", PACKED + UNPACKED)
def test_each_type_is_what_the_gguf_package_makes_of_it(stored, type_name):
    weight, expected = stored(type_name, (9, 512))
    assert bool(weight.packed) == (type_name in PACKED)
    assert_true(weight, expected)


@pytest.mark.parametrize("seed", range(150))
def test_any_chain_of_helpers(stored, seed):
    rng = random.Random(seed)

    def fresh(shape):
        kind = rng.choice([*PACKED, "permuted", "permuted", "F16", "Q2_K"])
        return permuted(shape, rng.randrange(99)) if kind == "permuted" else stored(kind, shape)

    weight, expected = fresh(rng.choice([(600, 256), (4, 6, 512)]))
    for _ in range(4):
        axis = rng.randrange(expected.ndim)
        size, step = expected.shape[axis], rng.choice([1, 16, 128])
        match rng.choice(["cut", "select", "join", "stack", "pad", "flatten", "transpose"]):
            case "cut":
                start = rng.randrange(0, size, step)
                span = range(start, min(size, start + step * rng.randint(1, 3)))
                weight, expected = (
                    weights.sliced(weight, span, axis),
                    expected.narrow(axis, start, len(span)),
                )
            case "select":
                chosen = rng.choices(range(size), k=rng.randint(1, 8))
                weight = weights.selected(weight, chosen, axis)
                expected = expected.index_select(axis, torch.tensor(chosen))
            case "join" if expected.shape[-1] % 256 == 0:
                other, values = fresh((2, *expected.shape[1:]))
                weight = weights.concatenated([weight, other, weight])
                expected = torch.cat([expected, values, expected])
            case "stack":
                weight, expected = weights.stacked([weight] * 2), torch.stack([expected] * 2)
            case "pad":
                weight = weights.padded(weight, len(expected) + 2)
                expected = torch.cat([expected, expected.new_zeros(2, *expected.shape[1:])])
            case "flatten":
                expected = expected.reshape(-1, expected.shape[-1])
                weight = weights.reshaped(weight, *expected.shape)
            case "transpose":
                weight, expected = weights.transposed(weight), expected.mT
        assert_true(weight, expected)


def test_what_families_do_keeps_it_packed(stored):
    (gate, _), (down, _) = stored("Q4_K", (8, 512)), stored("Q6_K", (8, 512))
    fused = weights.concatenated([weights.selected(gate, [3, 1]), gate, weights.padded(down, 10)])
    assert [(run.format.codes, run.rows) for run in fused.packed] == [("uint4", 10), ("uint6", 10)]
    assert [run.rows for run in weights.stacked([gate] * 256).packed] == [2048]
    back = weights.transposed(weights.sliced(weights.transposed(gate), range(2, 4), axis=1))
    assert [run.rows for run in back.packed] == [2]
    assert weights.derived(gate, lambda matrix: matrix * 2).packed is None


@pytest.mark.parametrize(
    ("span", "sizes"),
    [(range(256, 512), (32, 256)), (range(128, 512), (32, 128)), (range(16, 64), (16, 48))],
)
def test_a_cut_through_groups_makes_them_smaller(stored, span, sizes):
    (run,) = weights.sliced(stored("Q4_K", (4, 512))[0], span, axis=1).packed
    assert (run.format.group_size, run.format.super_group_size) == sizes


def test_only_a_declared_format_is_handed_over(stored):
    kept = (PackedSupport(codes=("uint4",), group_multiple=32),)
    q4_0, q4_1, q8_0 = (
        stored(name, (4, 64), kept, "bfloat16") for name in ("Q4_0", "Q4_1", "Q8_0")
    )
    assert q4_0[0].packed and not q4_1[0].packed and not q8_0[0].packed
    assert not weights.concatenated([q4_0[0], q8_0[0]]).packed
    assert not weights.sliced(q4_0[0], range(16), axis=1).packed
    assert torch.equal(q8_0[0].read(), q8_0[1].bfloat16())


def test_a_cut_reads_only_its_rows():
    (whole,), asked = permuted((4096, 64), 0)[0].packed, []

    def read(start, stop):
        asked.append((start, stop))
        return whole.read(start, stop)

    run = PackedRows(format=whole.format, rows=4096, read=read)
    stack = Dequantizer().weight("w", (256, 16, 64), (run,))
    weights.selected(stack, [200, 3]).read()
    assert asked == [(48, 64), (3200, 3216)]
