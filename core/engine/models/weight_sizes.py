"""The sizes of one rank's weights, found by building the model with ops that only count.

That needs neither the weights nor torch, and follows every slice, copy and fusion of a real load.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from engine.contract import Feature, LoraSpec, Ops, PackedFormat, Weight, WeightSize, WorkerConfig
from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.metadata import MetadataCheckpoint
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.layers.builder import Builder
from engine.models.layers.rope import Rope, RopeTables
from engine.models.lora.merging import with_adapter
from engine.models.sharding import Shard

_MATRIX_OPS = ("matrix", "expert_matrices", "head_matrices")
_CODE_BITS = {"uint4": 4, "uint5": 5, "uint6": 6, "uint8": 8, "e2m1": 4, "e4m3": 8}
_SCALE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "e4m3": 8, "e8m0": 8, "int8": 8}


@dataclass(frozen=True)
class WeightSizes:
    stored: tuple[WeightSize, ...]
    rope_widths: tuple[int, ...] = ()
    lora_width: int = 0
    """The parameters of an adapter on every target, per unit of LoRA rank."""

    def for_context(
        self, max_model_len: int, lora: LoraSpec | None = None
    ) -> tuple[WeightSize, ...]:
        """Adds the rope cos/sin tables and the LoRA slots."""
        tables = (WeightSize(shape=(max_model_len, n), is_matrix=False) for n in self.rope_widths)
        shapes = [(lora.max_loras, lora.max_rank, self.lora_width)] if lora else []
        slots = (WeightSize(shape=shape, is_matrix=False) for shape in shapes)
        return (*self.stored, *tuple(tables) * 2, *slots)


def weight_sizes(
    definition: Definition, repository: Repository | None, config: WorkerConfig
) -> WeightSizes:
    """Of `config`, only the ranks, the model's features and the packed formats matter."""
    if Feature.TORCH_MODULES in definition.spec.requires:
        from engine.models.fallback.model import TransformersModel

        shapes = cast(TransformersModel, definition).parameter_shapes()
        return WeightSizes(tuple(WeightSize(shape=shape, is_matrix=False) for shape in shapes))
    metadata = MetadataCheckpoint(repository, config.capabilities.packed)
    builder = dry_build(definition, with_adapter(metadata, definition, config), config)
    ops, rope_widths = (
        cast(_CountingOps, builder.ops),
        tuple(r.rotary_dim for r in builder.ropes.used),
    )
    return WeightSizes(tuple(ops.sizes), rope_widths, ops.lora_width)


def dry_build(
    definition: Definition, checkpoint: Checkpoint, config: WorkerConfig
) -> "_DryBuilder":
    builder = _DryBuilder(
        ops=cast("Ops[Any]", _CountingOps()),
        checkpoint=checkpoint,
        shard=Shard(config.rank, config.world_size),
        hidden_size=config.model.hidden_size,
        # One count serves every context. It leaves out learned positions and second rope tables.
        max_model_len=1,
        # Lowering these ops would not change the weights.
        features=config.model.requires | {Feature.PRIMITIVES, Feature.ROUTED_EXPERTS},
        aliases=definition.aliases,
    )
    definition.build(builder)
    return builder


class _CountingOps:
    def __init__(self) -> None:
        self.sizes: list[WeightSize] = []
        self.lora_width = 0

    def lora_target(self, name: str, inputs: int, outputs: Sequence[int]) -> object:
        self.lora_width += inputs * len(outputs) + sum(outputs)
        return object()

    def __getattr__(self, op: str) -> Callable[..., object]:
        def count(*arguments: object) -> object:
            self.sizes += (_size(item, op) for item in arguments if isinstance(item, Weight))
            return object()

        return count


class _UnbuiltRopes(RopeTables[Any]):
    """Only records the ropes, since computing their tables would import torch."""

    def __init__(self) -> None:
        self.used: list[Rope] = []

    def index(self, rope: Rope) -> int:
        if rope not in self.used:
            self.used.append(rope)
        return self.used.index(rope)


class _DryBuilder(Builder[Any]):
    @cached_property
    def ropes(self) -> _UnbuiltRopes:
        return _UnbuiltRopes()


def _size(weight: Weight, op: str) -> WeightSize:
    is_matrix, bits = op in _MATRIX_OPS or weight.role == "experts", None
    if weight.packed and is_matrix:
        rows = math.prod(weight.shape[:-1])
        bits = sum(run.rows * _bits(run.format) for run in weight.packed) / rows
    return WeightSize(shape=weight.shape, is_matrix=is_matrix, role=weight.role, packed_bits=bits)


def _bits(format: PackedFormat) -> float:
    code, scale = _CODE_BITS[format.codes], _SCALE_BITS[format.scale_type]
    shift = {"symmetric": 0, "zero_points": code, "offsets": scale}[format.shift]
    super_scales = 32 / format.super_group_size if format.super_group_size else 0
    return code + (scale + shift) / format.group_size + super_scales
