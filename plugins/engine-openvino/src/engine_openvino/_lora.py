"""LoRA adapters as inputs of the graph, so that loading one compiles nothing.

Each row is multiplied by every slot, and all but its own are masked between the two products.
"""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.contract import LoraMatrices, LoraSpec
from engine_openvino._nodes import concat, split
from engine_openvino._openvino import Node, opset


class Target(NamedTuple):
    a: Node
    """[parts * max_loras * max_rank, in]"""
    b: list[Node]
    """[max_loras * max_rank, out] for each part."""
    slot_of_rank: NDArray[np.int32]


def target(spec: LoraSpec, name: str, inputs: int, outputs: Sequence[int]) -> Target:
    ranks = spec.max_loras * spec.max_rank
    return Target(
        a=_parameter(f"a:{name}", len(outputs) * ranks, inputs),
        b=[_parameter(f"b{part}:{name}", ranks, size) for part, size in enumerate(outputs)],
        slot_of_rank=np.arange(1, spec.max_loras + 1, dtype=np.int32).repeat(spec.max_rank),
    )


def add(y: Node, x: Node, target: Target, slots: Node) -> Node:
    parts, ranks = len(target.b), len(target.slot_of_rank)
    own = opset.equal(opset.unsqueeze(slots, 1), np.tile(target.slot_of_rank, parts))
    low = opset.select(own, opset.matmul(x, target.a, False, True), np.float32(0))
    lows = split(low, [ranks] * parts) if parts > 1 else [low]
    changes = [opset.matmul(*pair, False, False) for pair in zip(lows, target.b, strict=True)]
    return opset.add(y, concat(changes, -1))


def load(
    spec: LoraSpec,
    arrays: Mapping[str, NDArray[np.float32]],
    slot: int,
    adapter: Mapping[str, Sequence[LoraMatrices | None]],
) -> None:
    """`arrays` are the targets' parameters by name, which is all that a cached graph has."""
    for name in (key.removeprefix("a:") for key in arrays if key.startswith("a:")):
        keys = list(takewhile(arrays.__contains__, (f"b{part}:{name}" for part in count())))
        stacks = arrays[f"a:{name}"].reshape(len(keys), spec.max_loras, spec.max_rank, -1)
        parts = adapter.get(name) or [None] * len(keys)
        for a, key, part in zip(stacks[:, slot - 1], keys, parts, strict=True):
            b = arrays[key].reshape(spec.max_loras, spec.max_rank, -1)[slot - 1]
            a[...] = b[...] = 0
            if part is None:
                continue
            if np.isfinite(part.b).all():
                a[: len(part.a)], b[: len(part.a)] = part.a, part.b.T
            else:  # Other slots' rows multiply `b` by 0, so put NaN in `a`, which is masked.
                a[...] = np.nan


def _parameter(name: str, *shape: int) -> Node:
    parameter = opset.parameter(list(shape), np.float32)
    parameter.output(0).set_names({name})
    return parameter
