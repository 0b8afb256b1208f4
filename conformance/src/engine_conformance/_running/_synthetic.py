"""Models that are made to be checked: independent parts, each with its own columns of the logits.

A model is only a function over `Ops`, so this reaches the ops, the attention backend and the
compiler of any plugin, whatever its tensors are. One load serves many parts.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from engine.contract import Feature, LayerSpec, ModelSource, ModelSpec, Weight
from engine_conformance._running._reference import Array, ReferenceOps, attention
from engine_conformance._running._subject import PLAIN_LAYER

TOKENS = 64
"""The ids that a model takes. All but the next two are ordinary."""
PADDING = 0
"""The id that batches are padded with. Its values are huge, so that a stray one shows."""
POISON = 1
"""Its keys and values are NaN."""


class Loader:
    """Hands a part's weights to a plugin's ops, or as they are to the reference."""

    def __init__(self, ops: Any, name: str, seed: int) -> None:
        self.ops, self._name, self._count = ops, name, 0
        self.random = np.random.default_rng([seed, zlib.crc32(name.encode())])

    def normal(self, *shape: int, deviation: float = 1) -> Array:
        return self.random.normal(0, deviation, shape)

    def constant(self, values: Array) -> Any:
        return self._place("constant", values.astype(np.float32))

    def matrix(self, values: Array) -> Any:
        return self._place("matrix", values.astype(np.float32))

    def table(self, width: int, deviation: float = 1) -> Any:
        """A random row for each token."""
        return self.constant(self.normal(TOKENS, width, deviation=deviation))

    def _place(self, method: str, values: Array) -> Any:
        if isinstance(self.ops, ReferenceOps):
            return values
        import torch

        self._count += 1
        read = partial(torch.tensor, values)
        weight = Weight(name=f"{self._name}.{self._count}", shape=values.shape, read=read)
        return getattr(self.ops, method)(weight)


Compute = Callable[[Any, Any, Any], Any]
"""`[T, width]` from the token ids, the positions, and `attend(q, k, v)` of the part's layer."""


class Part(NamedTuple):
    name: str
    width: int
    build: Callable[[Loader], Compute]
    layer: LayerSpec | None = None
    requires: Feature | None = None


def attention_part(name: str, layer: LayerSpec, silent: bool = False) -> Part:
    """q, k and v are views of one tensor, as in a real model. A silent part yields zeros."""
    counts = layer.heads, layer.kv_heads, layer.kv_heads
    q_width, kv_width = layer.heads * layer.head_size, layer.kv_heads * layer.head_size

    def build(load: Loader) -> Compute:
        ops, values = load.ops, load.normal(TOKENS, q_width + 2 * kv_width)
        # Scores with a deviation of 2: a few tokens matter, so a wrong one is not averaged away.
        values[:, :q_width] *= 2 / (layer.scale * layer.head_size**0.5)
        values[PADDING, q_width:-kv_width], values[PADDING, -kv_width:] = 0, 1000
        values[POISON, q_width:] = np.nan
        table = load.constant(np.zeros_like(values) if silent else values)
        return lambda ids, positions, attend: attend(
            *ops.split_heads(ops.take_rows(table, ids), counts, layer.head_size)
        )

    return Part(name, q_width, build, layer)


@dataclass(frozen=True)
class Synthetic:
    """Column 0 of the logits is zero, so that they can be recovered from their logprobs."""

    named: tuple[Part, ...]
    seed: int = 0

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """A worker may count on there being an attention layer."""
        if any(part.layer for part in self.named):
            return self.named
        return (*self.named, attention_part("silent", PLAIN_LAYER, silent=True))

    @cached_property
    def columns(self) -> dict[str, slice]:
        ends = np.cumsum([1, *(part.width for part in self.parts)]).tolist()
        return {part.name: slice(*ends[i : i + 2]) for i, part in enumerate(self.parts)}

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec(
            architecture="ConformanceModel",
            vocab_size=1 + sum(part.width for part in self.parts),
            hidden_size=128,
            layers=tuple(part.layer for part in self.parts if part.layer),
            requires=frozenset(part.requires for part in self.parts if part.requires),
        )

    def source(self, on_build: Callable[[Any], None]) -> ModelSource:
        def build(ops: Any) -> Any:
            on_build(ops)
            return self._build(ops)

        identity = repr(([part.name for part in self.parts], self.spec.layers, self.seed))
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return ModelSource(spec=self.spec, build=build, fingerprint=digest)

    def expected(self, tokens: Sequence[int]) -> Array:
        """The reference's logits at each position."""
        positions, layers = np.arange(len(tokens)), self.spec.layers
        logits = self._reference(
            np.array(tokens), positions, positions, lambda i, *qkv: attention(layers[i], *qkv)
        )
        return np.asarray(logits, np.float32)

    @cached_property
    def _reference(self) -> Any:
        return self._build(ReferenceOps())

    def _build(self, ops: Any) -> Any:
        built, layer = [], -1
        for part in self.parts:
            load = Loader(ops, part.name, self.seed)
            compute = part.build(load)
            # There is no op that joins tensors, so a matrix of ones and zeros places each part.
            placing = np.eye(self.spec.vocab_size, part.width, -self.columns[part.name].start)
            layer += part.layer is not None
            built.append((compute, load.matrix(placing), layer))

        def forward(token_ids: Any, positions: Any, logit_rows: Any, attend: Any) -> Any:
            logits = None
            for compute, placing, layer in built:
                out = compute(token_ids, positions, partial(attend, layer))
                placed = ops.linear(ops.take_rows(out, logit_rows), placing, None)
                logits = placed if logits is None else ops.add(logits, placed)
            return logits

        return forward
