"""Models that are made to be checked: independent parts, each with its own columns of the logits.

A model is only a function over `Ops`, so this reaches the ops, the attention backend and the
compiler of any plugin, whatever its tensors are. One load serves many parts.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from engine.contract import (
    ConvSpec,
    DType,
    Feature,
    LayerSpec,
    ModelInputs,
    ModelOutputs,
    ModelSource,
    ModelSpec,
    ModelStep,
    RecurrenceSpec,
    Weight,
)
from engine_conformance._running._extras import LORA, Extras
from engine_conformance._running._reference import (
    Array,
    ReferenceOps,
    ReferenceRecur,
    attention,
    rounded,
)
from engine_conformance._running._verdicts import Failed
from engine_conformance._shapes import Shapes

TOKENS = 64
"""The ids that a model takes. All but the next two are ordinary."""
PADDING = 0
"""The id that batches are padded with. Its values are huge, so that a stray one shows."""
POISON = 1
"""Its keys and values are NaN, and so is a state that it has passed through."""
_SINKS = (2.5, 100, 0.5, -100, 5, 4)
"""Most weigh as much as a few tokens. The exponentials of two leave the range of float32."""


class Loader:
    """Hands a part's weights to a plugin's ops, or as they are to the reference."""

    def __init__(self, ops: Any, name: str, model: "Synthetic") -> None:
        self.ops, self._name, self._model, self._count = ops, name, model, 0
        self.random = np.random.default_rng([model.seed, zlib.crc32(name.encode())])
        self.head: Any = None
        """A model's only part may set this matrix, which then makes all the logits."""

    def normal(self, *shape: int, deviation: float = 1) -> Array:
        return self.random.normal(0, deviation, shape)

    def constant(self, values: Array) -> Any:
        return self.place("constant", values)

    def matrix(self, values: Array, **fields: Any) -> Any:
        return self.place("matrix", values, **fields)

    def table(self, width: int, deviation: float = 1) -> Any:
        """A random row for each token."""
        return self.constant(self.normal(TOKENS, width, deviation=deviation))

    def place(self, method: str, values: Array, **fields: Any) -> Any:
        """Through that method of the ops, with these further fields of `Weight`."""
        values = rounded(values, self._model.stored or "float32")
        if isinstance(self.ops, ReferenceOps):
            return values
        import torch

        self._count += 1
        read = partial(torch.tensor, values)
        if self._model.stored:
            read = partial(self._model.as_stored, values, transposed=self._count % 2 == 0)
        name = f"{self._name}.{self._count}"
        weight = Weight(name=name, shape=values.shape, read=read, **fields)
        return getattr(self.ops, method)(weight)


Compute = Callable[[Any, Any, Any], Any]
"""`[T, width]` from the token ids, the positions, and the part's own layer: `attend(q, k, v)`, or
a method of `Recur` without its first argument. A part whose feature has an input in `_INPUTS` gets
that in place of the positions."""

_INPUTS = {
    Feature.ROPE_POSITIONS: "rope_positions",
    Feature.INPUT_EMBEDDINGS: "input_embeddings",
    Feature.LORA: "lora_slots",
}


class Part(NamedTuple):
    name: str
    width: int
    build: Callable[[Loader], Compute]
    layer: LayerSpec | None = None
    requires: tuple[Feature, ...] = ()
    state: ConvSpec | RecurrenceSpec | None = None
    hidden: int = 0
    """The hidden size that a model with this part declares, if it is more than usual."""
    lora: tuple[int, ...] = ()
    """The LoRA target of its name: the width of the input, and then of each part."""
    at_logit_rows: bool = False
    """It gets the logit rows in place of a layer, and computes only those."""


@cache  # Equal parts let checks share a worker.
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
        sinks = [load.constant(np.resize(_SINKS, layer.heads))] if layer.sinks else []
        return lambda ids, positions, attend: attend(
            *ops.split_heads(ops.take_rows(table, ids), counts, layer.head_size), *sinks
        )

    return Part(name, q_width, build, layer, (Feature.ATTENTION_SINKS,) if layer.sinks else ())


def projected(part: Part, shapes: Shapes) -> Part:
    """For a part that is too wide to have a column of the logits for each of its own."""
    width = shapes.width(64)

    def build(load: Loader) -> Compute:
        compute = part.build(load)
        matrix = load.matrix(load.normal(width, part.width, deviation=part.width**-0.5))
        return lambda *arguments: load.ops.linear(compute(*arguments), matrix, None)

    return part._replace(width=width, build=build)


def language_model(shapes: Shapes, embedding: Array, head: Array | None = None) -> Part:
    """A whole model, whose logits are `embedding[ids] @ head.T`. Without a head, it is tied."""
    layer, hidden = shapes.layer(2, 2), embedding.shape[1]
    width = 2 * layer.head_size

    def build(load: Loader) -> Compute:
        ops, matrix = load.ops, load.matrix(embedding, role="embedding")
        load.head = matrix if head is None else load.matrix(head, role="head")
        qkv, output = (load.matrix(np.zeros(of)) for of in ((3 * width, hidden), (hidden, width)))

        def compute(ids: Any, positions: Any, attend: Any) -> Any:
            x = ops.embedding(ids, matrix)
            heads = ops.split_heads(ops.linear(x, qkv, None), (2, 2, 2), layer.head_size)
            return ops.add(x, ops.linear(attend(*heads), output, None))

        return compute

    vocab = len(embedding if head is None else head)
    return Part(f"logits of {vocab} tokens", vocab - 1, build, layer)


@dataclass(frozen=True)
class Synthetic:
    """Column 0 of the logits is zero, so that they can be recovered from their logprobs."""

    named: tuple[Part, ...]
    shapes: Shapes
    seed: int = 0
    stored: DType | None = None
    """If set, weights come as from a checkpoint: in this precision, and some of them transposed."""
    pooling: bool = False
    """If set, the same columns are output rows, and the vocabulary has another size."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """A worker may count on there being an attention layer."""
        if any(part.layer for part in self.named):
            return self.named
        return (*self.named, attention_part("silent", self.shapes.layer(2, 2), silent=True))

    @cached_property
    def columns(self) -> dict[str, slice]:
        ends = np.cumsum([1, *(part.width for part in self.parts)]).tolist()
        return {part.name: slice(*ends[i : i + 2]) for i, part in enumerate(self.parts)}

    @cached_property
    def spec(self) -> ModelSpec:
        requires = frozenset(feature for part in self.parts for feature in part.requires)
        inputs = (part.width for part in self.parts if Feature.INPUT_EMBEDDINGS in part.requires)
        return ModelSpec(
            architecture="ConformanceModel",
            vocab_size=self.shapes.vocab(self._width + TOKENS) if self.pooling else self._width,
            hidden_size=max(self.shapes.width(256), *(part.hidden for part in self.parts)),
            layers=tuple(part.layer for part in self.parts if part.layer),
            stored_dtype=self.stored or "float32",
            requires=requires | {Feature.POOLING} if self.pooling else requires,
            states=tuple(part.state for part in self.parts if part.state),
            output_size=self._width if self.pooling else None,
            input_size=next(inputs, None),
            lora=LORA if Feature.LORA in requires else None,
        )

    @cached_property
    def _width(self) -> int:
        return self.shapes.vocab(1 + sum(part.width for part in self.parts))

    @cached_property
    def handed_out(self) -> list[tuple[Any, Any]]:
        """With `stored`: each tensor that `Weight.read` has returned, and a copy of it."""
        return []

    def as_stored(self, values: Array, transposed: bool) -> Any:
        import torch

        tensor = torch.tensor(values, dtype=getattr(torch, self.spec.stored_dtype))
        if transposed and tensor.ndim > 1:
            tensor = tensor.mT.contiguous().mT
        self.handed_out.append((tensor, tensor.clone()))
        return tensor

    def source(
        self, on_build: Callable[[Any], None], on_run: Callable[[], None] = lambda: None
    ) -> ModelSource:
        def build(ops: Any) -> Any:
            on_build(ops)
            return self._build(ops, on_run)

        names = [part.name for part in self.parts]
        identity = repr((names, self.spec.layers, self.seed, self.stored, self.pooling))
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return ModelSource(spec=self.spec, build=build, fingerprint=digest)

    def expected(
        self,
        tokens: Sequence[int],
        rope_offset: int = 0,
        rows: Sequence[int] | None = None,
        extras: Extras | None = None,
    ) -> Array:
        """The reference's logits at these positions, or at each."""
        positions, layers = np.arange(len(tokens)), self.spec.layers
        wanted = positions if rows is None else np.array(rows)
        extras, width = extras or Extras(), self.spec.input_size
        ends = np.array(extras.ends_at(range(len(tokens)))) if extras.ends else None

        def attend(layer: int, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
            return attention(layers[layer], q, k, v, sinks, wanted, ends)

        given: dict[str, Any] = {"attend": attend, "attend_with_sinks": attend}
        inputs = ModelInputs(
            token_ids=np.array(tokens),
            positions=positions,
            logit_rows=wanted,
            rope_positions=positions + rope_offset,
            recur=ReferenceRecur(),
            input_embeddings=extras.dense_embeddings(len(tokens), width) if width else None,
            lora_slots=np.full(len(tokens), extras.adapter, object),
            **given,
        )
        with np.errstate(all="ignore"):  # Some parts overflow, or hold NaN, on purpose.
            return np.asarray(self._reference.run(inputs).logits, np.float32)

    @cached_property
    def _reference(self) -> ModelStep[Any]:
        return self._build(ReferenceOps(), lambda: None)

    def _build(self, ops: Any, on_run: Callable[[], None]) -> ModelStep[Any]:
        built, layer, state = [], -1, -1
        for part in self.parts:
            load = Loader(ops, part.name, self)
            compute = part.build(load)
            if load.head is None:
                # No op of 1.0 joins tensors, so a matrix of ones and zeros places each part.
                shape = self._width, self.shapes.width(part.width)
                placing = np.eye(*shape, -self.columns[part.name].start, np.float32)
                placing[:, part.width :] = 0
                compute, load.head = _padded(load, compute, part, shape[1]), load.matrix(placing)
            layer += part.layer is not None
            state += part.state is not None
            built.append((compute, load.head, _arguments(part, layer, state), part.at_logit_rows))

        def run(inputs: ModelInputs[Any]) -> ModelOutputs[Any]:
            on_run()
            logits = None
            for compute, head, arguments, at_logit_rows in built:
                out = compute(inputs.token_ids, *arguments(inputs))
                if not (at_logit_rows or self.pooling):
                    out = ops.take_rows(out, inputs.logit_rows)
                placed = ops.linear(out, head, None)
                logits = placed if logits is None else ops.add(logits, placed)
            if self.pooling:  # Such a model need not end in a product.
                logits = ops.take_rows(logits, inputs.logit_rows)
            return ModelOutputs(logits=logits)

        return ModelStep(run)


def _padded(load: Loader, compute: Compute, part: Part, width: int) -> Compute:
    """To a width that the platform's `linear` takes. Only parts with primitives need it."""
    if width == part.width:
        return compute
    ops, zeros = load.ops, load.constant(np.zeros((TOKENS, width - part.width)))
    return lambda ids, *rest: ops.concat([compute(ids, *rest), ops.take_rows(zeros, ids)])


def _arguments(part: Part, layer: int, state: int) -> Callable[[ModelInputs[Any]], tuple[Any, Any]]:
    """Picks the part's positions and its layer from the inputs of a step."""
    positions = next((_INPUTS[one] for one in part.requires if one in _INPUTS), "positions")
    attend = "attend_with_sinks" if part.layer and part.layer.sinks else "attend"
    recurrent = getattr(part.state, "kind", "causal_conv") if part.state else None

    def pick(inputs: ModelInputs[Any]) -> tuple[Any, Any]:
        if recurrent:
            return inputs.positions, partial(getattr(_field(inputs, "recur"), recurrent), state)
        if part.at_logit_rows:
            return _field(inputs, positions), inputs.logit_rows
        return _field(inputs, positions), partial(_field(inputs, attend), layer)

    return pick


def _field(inputs: ModelInputs[Any], name: str) -> Any:
    value = getattr(inputs, name)
    if value is None:
        raise Failed(f"the worker calls `build_step`, and fills in `ModelInputs.{name}`", "None")
    return value
