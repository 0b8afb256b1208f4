"""A sequence's inputs other than its tokens: spans, input embeddings and a LoRA adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from engine.contract import LoraMatrices, LoraSpec
from engine_conformance._running._reference import Array

LORA = LoraSpec(max_loras=3, max_rank=16)

Adapter = Mapping[str, Sequence[LoraMatrices | None]]


@dataclass
class SeqInputs:
    ends: dict[int, int] = field(default_factory=dict)
    """`Batch.attention_ends` by position, where a token sees later ones."""
    embeddings: dict[int, Array] = field(default_factory=dict)
    """By position."""
    lora_slot: int = 0
    adapter: Adapter = field(default_factory=dict)
    """What that slot holds."""

    def add_span(self, start: int, stop: int) -> None:
        """Its tokens all see each other."""
        self.ends |= dict.fromkeys(range(start, stop), stop)

    def cut_at(self, chunk: range) -> None:
        """No token sees past its step, which a platform's limits may end inside a span."""
        self.ends |= {p: min(self.ends[p], chunk.stop) for p in chunk if p in self.ends}

    def ends_at(self, positions: range) -> list[int]:
        return [self.ends.get(position, position + 1) for position in positions]

    def dense_embeddings(self, length: int, width: int) -> Array:
        return np.array([self.embeddings.get(p, np.zeros(width)) for p in range(length)], "f")
