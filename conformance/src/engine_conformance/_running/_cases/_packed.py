"""Cases whose matrices are stored quantized, in the formats of real checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, get_args

import numpy as np

from engine.contract import CodeType, PackedFormat, PackedRows, PackedSupport, PackedValues
from engine_conformance._running._cases._features import ROUTED, routing_weights
from engine_conformance._running._cases._synthetic import INPUT_VOCAB, Case, Compute, Loader
from engine_conformance._running._reference import Array
from engine_conformance._shapes import Shapes

_INPUTS = 512


def _floats(exponent_bits: int, mantissa_bits: int) -> Array:
    """The value of each code of a small float."""
    exponent, mantissa = np.divmod(
        np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits
    )
    bias = (1 << exponent_bits - 1) - 1
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (exponent.clip(1) - bias)
    return np.concatenate([sizes, -sizes])


_FLOATS = {"e2m1": _floats(2, 1), "e4m3": _floats(4, 3)}


def _format(codes: CodeType, group_size: int, scale_type: Any, **more: Any) -> PackedFormat:
    return PackedFormat(codes=codes, group_size=group_size, scale_type=scale_type, **more)


_FORMATS = {
    "GPTQ": _format("uint4", 128, "float16"),
    "GPTQ with desc_act": _format("uint4", 64, "float16", shift="zero_points", permuted=True),
    "AWQ": _format("uint4", 128, "bfloat16", shift="zero_points"),
    "Q4_0": _format("uint4", 32, "float16"),
    "Q4_1": _format("uint4", 32, "float16", shift="offsets"),
    "Q4_K": _format("uint4", 32, "int8", shift="offsets", super_group_size=256),
    "Q5_0": _format("uint5", 32, "float16"),
    "Q5_K": _format("uint5", 32, "int8", shift="offsets", super_group_size=256),
    "Q6_K": _format("uint6", 16, "int8", super_group_size=256),
    "Q8_0": _format("uint8", 32, "float16"),
    "8-bit GPTQ": _format("uint8", 128, "float16", shift="zero_points"),
    "8-bit GPTQ with desc_act": _format("uint8", 128, "float16", permuted=True),
    "MXFP4": _format("e2m1", 32, "e8m0"),
    "NVFP4": _format("e2m1", 16, "e4m3", super_group_size=_INPUTS),
    "block FP8": _format("e4m3", 128, "float32"),
    **{f"{codes} by rows": _format(codes, _INPUTS, "float32") for codes in get_args(CodeType)},
}


def packed_cases(
    shapes: Shapes, supports: Sequence[PackedSupport], on_read: Callable[[str], None]
) -> tuple[list[Case], list[Case]]:
    """A product in each covered format, and then other uses. `on_read` gets a case's name."""
    covered = {k: v for k, v in _FORMATS.items() if any(s.covers(v) for s in supports)}

    def case(
        name: str, use: Callable[..., Compute], formats: list[PackedFormat], width: int
    ) -> Case:
        return Case(
            name, width, partial(use, partial(_place, formats, partial(on_read, name)), width)
        )

    products = [
        case(name, _product, [format], shapes.width(40)) for name, format in covered.items()
    ]
    rows = shapes.width(12) * len(covered)
    others = [case("runs of all formats", _product, [*covered.values()], rows)]
    for name in {format.codes: name for name, format in reversed(covered.items())}.values():
        others.append(
            case(f"an embedding in {name}", _embedding, [covered[name]], shapes.width(32))
        )
        experts = case(f"experts in {name}", _experts, [covered[name]], shapes.width(32))
        others.append(experts._replace(requires=ROUTED))
    return products, others


def _activations(load: Loader) -> Any:
    # Their mean is not 0, so that a zero point that is off by one adds up.
    return load.constant(load.normal(INPUT_VOCAB, _INPUTS, deviation=0.7) + 0.7)


def _product(place: Callable[..., Any], width: int, load: Loader) -> Compute:
    ops, table, matrix = load.ops, _activations(load), place(load, "matrix", (width,))
    bias = load.constant(load.normal(width))
    return lambda ids, positions, attend: ops.linear(ops.take_rows(table, ids), matrix, bias)


def _embedding(place: Callable[..., Any], width: int, load: Loader) -> Compute:
    ops, matrix = load.ops, place(load, "matrix", (INPUT_VOCAB,), role="embedding")
    mixing = load.matrix(load.normal(width, _INPUTS))
    return lambda ids, positions, attend: ops.linear(ops.embedding(ids, matrix), mixing, None)


def _experts(place: Callable[..., Any], width: int, load: Loader) -> Compute:
    ops, table, weights = load.ops, _activations(load), routing_weights(load, 3, 2)
    matrices = place(load, "expert_matrices", (3, width), role="experts")

    def compute(ids: Any, positions: Any, attend: Any) -> Any:
        shares = ops.to_float32(ops.take_rows(weights, ids))
        rows, routing = ops.dispatch(ops.take_rows(table, ids), shares, 2)
        return ops.combine(ops.expert_linear(rows, routing, matrices, None), routing)

    return compute


def _place(
    formats: list[PackedFormat],
    on_read: Callable[[], None],
    load: Loader,
    method: str,
    shape: tuple[int, ...],
    **more: Any,
) -> Any:
    """A weight `[*shape, _INPUTS]`, with an equal run of rows in each format."""
    rows = int(np.prod(shape)) // len(formats)
    runs = [_random_rows(load.random, format, rows) for format in formats]

    def read(values: PackedValues, start: int, stop: int) -> PackedValues:
        on_read()
        names = [f.name for f in fields(values) if np.ndim(getattr(values, f.name)) == 2]
        return replace(values, **{name: getattr(values, name)[start:stop] for name in names})

    packed = tuple(PackedRows(format=r.format, rows=rows, read=partial(read, r)) for r in runs)
    dense = np.concatenate([_dequantized(run) for run in runs]).reshape(*shape, _INPUTS)
    return load.place(method, dense, packed=packed, **more)


def _random_rows(random: np.random.Generator, format: PackedFormat, rows: int) -> PackedValues:
    """Every code, and scales of both signs and 0, such that a row has a norm of about 1."""
    count, groups = len(_levels(format)), (rows, _INPUTS // format.group_size)
    codes = random.integers(0, count, (rows, _INPUTS), np.uint8)
    if format.codes == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        codes[0] &= 0x87  # Subnormals, which vanish beside larger values.
    centred = _levels(format)[codes] - (0 if format.codes in _FLOATS else count // 2)
    scales = random.uniform(0.3, 1.5, groups) / np.linalg.norm(centred, axis=1, keepdims=True)
    if format.scale_type != "e8m0":
        scales *= random.choice([1, 1, -1], groups)
        scales[1, 1:2] = 0
    # In column order, since the arrays need not be contiguous.
    values: dict[str, Any] = {"codes": np.asfortranarray(codes)}
    values["scales"], values["super_scales"] = _stored(scales, format)
    if format.shift == "zero_points":
        # Mostly near the middle, as they are in a checkpoint.
        points = np.rint(random.normal(count / 2, 2, groups)).clip(0, count - 1)
        points[2, 0], points[3, 0] = 0, count - 1
        values["zero_points"] = points.astype(np.uint8)
    elif format.shift == "offsets":
        offsets = -scales * random.normal(count / 2, 1, groups)
        values["offsets"], values["super_offsets"] = _stored(offsets, format)
    if format.permuted:
        values["input_order"] = random.permutation(_INPUTS).astype(np.int32)
    return PackedValues(format=format, **values)


def _stored(wanted: Array, format: PackedFormat) -> tuple[Array, Array | None]:
    """The nearest that the format holds: a factor for each group, and one for each super-group."""
    if format.super_group_size is None:
        return _rounded(wanted, format.scale_type), None
    members = format.super_group_size // format.group_size
    largest = np.abs(wanted).reshape(len(wanted), -1, members).max(-1)
    factors = _rounded(largest / 120, "float16" if format.scale_type == "int8" else "float32")
    return _rounded(wanted / factors.repeat(members, axis=1), format.scale_type), factors


def _rounded(values: Array, kind: str) -> Array:
    if kind == "int8":
        values = np.rint(values)
    elif kind == "float16":
        values = values.astype(np.float16)
    elif bits := {"bfloat16": 8, "e4m3": 4, "e8m0": 1}.get(kind):
        mantissa, exponent = np.frexp(values)
        values = np.ldexp(np.rint(mantissa * 2**bits), exponent - bits)
    return np.asfortranarray(values, np.float32)


def _levels(format: PackedFormat) -> Array:
    """The value of each code."""
    if format.codes in _FLOATS:
        return _FLOATS[format.codes]
    return np.arange(2.0 ** int(format.codes.removeprefix("uint")))


def _dequantized(values: PackedValues) -> Array:
    def wide(*factors: Array | None) -> Any:
        given = [f.repeat(_INPUTS // f.shape[1], axis=1) for f in factors if f is not None]
        return np.prod(given, axis=0, dtype=np.float64) if given else 0

    format, levels = values.format, _levels(values.format)
    symmetric = format.shift == "symmetric" and format.codes not in _FLOATS
    centred = levels[values.codes] - (len(levels) // 2 if symmetric else wide(values.zero_points))
    dense = centred * wide(values.scales, values.super_scales)
    dense += wide(values.offsets, values.super_offsets)
    order = values.input_order
    return np.asarray(dense if order is None else dense[:, np.argsort(order)])
