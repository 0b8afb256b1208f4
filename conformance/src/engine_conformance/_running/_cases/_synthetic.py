"""Synthetic models: independent test cases, each with its own columns of the logits.

A model is only a function over `Ops`, so this reaches the ops, the attention backend and the
compiler of any plugin, whatever its tensors are. One load serves many cases.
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
from engine_conformance._running._assertions import Failed
from engine_conformance._running._cases._seq_inputs import LORA, SeqInputs
from engine_conformance._running._reference import (
    Array,
    ReferenceOps,
    ReferenceRecur,
    attention,
    rounded,
)
from engine_conformance._shapes import Shapes

INPUT_VOCAB = 64
"""A model takes token ids below this. All but the next two are ordinary."""
PAD_TOKEN = 0
"""The id that batches are padded with. Its values are huge, so that a stray one shows."""
NAN_TOKEN = 1
"""Its keys and values are NaN, and so is a state that it has passed through."""
_SINKS = (2.5, 100, 0.5, -100, 5, 4)
"""Most weigh as much as a few tokens. The exponentials of two leave the range of float32."""


class Loader:
    """Hands a case's weights to a plugin's ops, or as they are to the reference."""

    def __init__(self, ops: Any, name: str, model: "SyntheticModel") -> None:
        self.ops, self._name, self._model, self._count = ops, name, model, 0
        self.random = np.random.default_rng([model.seed, zlib.crc32(name.encode())])
        self.head: Any = None
        """A model's only case may set this matrix, which then makes all the logits."""

    def normal(self, *shape: int, deviation: float = 1) -> Array:
        return self.random.normal(0, deviation, shape)

    def constant(self, values: Array) -> Any:
        return self.place("constant", values)

    def matrix(self, values: Array, **fields: Any) -> Any:
        return self.place("matrix", values, **fields)

    def table(self, width: int, deviation: float = 1) -> Any:
        """A random row for each token."""
        return self.constant(self.normal(INPUT_VOCAB, width, deviation=deviation))

    def place(self, method: str, values: Array, **fields: Any) -> Any:
        """Loads the values through that method of the ops. `fields` are those of `Weight`."""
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
"""`[T, width]` from the token ids, the positions, and the case's own layer: `attend(q, k, v)`, or
a method of `Recur` without its first argument. A case whose feature has an input in `_INPUTS` gets
that in place of the positions."""

_INPUTS = {
    Feature.ROPE_POSITIONS: "rope_positions",
    Feature.INPUT_EMBEDDINGS: "input_embeddings",
    Feature.LORA: "lora_slots",
}


class Case(NamedTuple):
    """A small network that tests one thing, and yields `width` columns of the logits."""

    name: str
    width: int
    build: Callable[[Loader], Compute]
    layer: LayerSpec | None = None
    requires: tuple[Feature, ...] = ()
    state: ConvSpec | RecurrenceSpec | None = None
    hidden: int = 0
    """The hidden size that a model with this case declares, if it is more than usual."""
    lora: tuple[int, ...] = ()
    """The LoRA target of its name: the width of the input, and then of each part."""
    at_logit_rows: bool = False
    """It gets the logit rows in place of a layer, and computes only those."""


@cache  # Equal cases let checks share a worker.
def attention_case(name: str, layer: LayerSpec, all_zeros: bool = False) -> Case:
    """q, k and v are views of one tensor, as in a real model."""
    counts = layer.heads, layer.kv_heads, layer.kv_heads
    q_width, kv_width = layer.heads * layer.head_size, layer.kv_heads * layer.head_size

    def build(load: Loader) -> Compute:
        ops, values = load.ops, load.normal(INPUT_VOCAB, q_width + 2 * kv_width)
        # Scores with a deviation of 2: a few tokens matter, so a wrong one is not averaged away.
        values[:, :q_width] *= 2 / (layer.scale * layer.head_size**0.5)
        values[PAD_TOKEN, q_width:-kv_width], values[PAD_TOKEN, -kv_width:] = 0, 1000
        values[NAN_TOKEN, q_width:] = np.nan
        table = load.constant(np.zeros_like(values) if all_zeros else values)
        sinks = [load.constant(np.resize(_SINKS, layer.heads))] if layer.sinks else []
        return lambda ids, positions, attend: attend(
            *ops.split_heads(ops.take_rows(table, ids), counts, layer.head_size), *sinks
        )

    return Case(name, q_width, build, layer, (Feature.ATTENTION_SINKS,) if layer.sinks else ())


def projected(case: Case, shapes: Shapes) -> Case:
    """Projects a case's output to 64 columns, where it is too wide to be logits itself."""
    width = shapes.width(64)

    def build(load: Loader) -> Compute:
        compute = case.build(load)
        matrix = load.matrix(load.normal(width, case.width, deviation=case.width**-0.5))
        return lambda *arguments: load.ops.linear(compute(*arguments), matrix, None)

    return case._replace(width=width, build=build)


def language_model(shapes: Shapes, embedding: Array, head: Array | None = None) -> Case:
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
    return Case(f"logits of {vocab} tokens", vocab - 1, build, layer)


@dataclass(frozen=True)
class SyntheticModel:
    """Column 0 of the logits is zero, so that they can be recovered from their logprobs."""

    named: tuple[Case, ...]
    shapes: Shapes
    seed: int = 0
    stored: DType | None = None
    """If set, weights come as from a checkpoint: in this precision, and some of them transposed."""
    pooling: bool = False
    """If set, the same columns are output rows, and the vocabulary has another size."""

    @cached_property
    def cases(self) -> tuple[Case, ...]:
        """With an attention layer added if there is none, since a worker may rely on one."""
        if any(case.layer for case in self.named):
            return self.named
        return (
            *self.named,
            attention_case("attention over zeros", self.shapes.layer(2, 2), all_zeros=True),
        )

    @cached_property
    def columns(self) -> dict[str, slice]:
        ends = np.cumsum([1, *(case.width for case in self.cases)]).tolist()
        return {case.name: slice(*ends[i : i + 2]) for i, case in enumerate(self.cases)}

    @cached_property
    def spec(self) -> ModelSpec:
        requires = frozenset(feature for case in self.cases for feature in case.requires)
        inputs = (case.width for case in self.cases if Feature.INPUT_EMBEDDINGS in case.requires)
        return ModelSpec(
            architecture="ConformanceModel",
            vocab_size=self.shapes.vocab(self._width + INPUT_VOCAB)
            if self.pooling
            else self._width,
            hidden_size=max(self.shapes.width(256), *(case.hidden for case in self.cases)),
            layers=tuple(case.layer for case in self.cases if case.layer),
            stored_dtype=self.stored or "float32",
            requires=requires | {Feature.POOLING} if self.pooling else requires,
            states=tuple(case.state for case in self.cases if case.state),
            output_size=self._width if self.pooling else None,
            input_size=next(inputs, None),
            lora=LORA if Feature.LORA in requires else None,
        )

    @cached_property
    def _width(self) -> int:
        return self.shapes.vocab(1 + sum(case.width for case in self.cases))

    @cached_property
    def tensors_read(self) -> list[tuple[Any, Any]]:
        """With `stored`: each tensor that `Weight.read` has returned, and a copy of it."""
        return []

    def as_stored(self, values: Array, transposed: bool) -> Any:
        import torch

        tensor = torch.tensor(values, dtype=getattr(torch, self.spec.stored_dtype))
        if transposed and tensor.ndim > 1:
            tensor = tensor.mT.contiguous().mT
        self.tensors_read.append((tensor, tensor.clone()))
        return tensor

    def source(
        self, on_build: Callable[[Any], None], on_run: Callable[[], None] = lambda: None
    ) -> ModelSource:
        def build(ops: Any) -> Any:
            on_build(ops)
            return self._build(ops, on_run)

        names = [case.name for case in self.cases]
        identity = repr((names, self.spec.layers, self.seed, self.stored, self.pooling))
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return ModelSource(spec=self.spec, build=build, fingerprint=digest)

    def expected(
        self,
        tokens: Sequence[int],
        rope_offset: int = 0,
        rows: Sequence[int] | None = None,
        seq_inputs: SeqInputs | None = None,
    ) -> Array:
        """The reference's logits at these positions, or at each."""
        positions, layers = np.arange(len(tokens)), self.spec.layers
        wanted = positions if rows is None else np.array(rows)
        seq_inputs, width = seq_inputs or SeqInputs(), self.spec.input_size
        ends = np.array(seq_inputs.ends_at(range(len(tokens)))) if seq_inputs.ends else None

        def attend(layer: int, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
            return attention(layers[layer], q, k, v, sinks, wanted, ends)

        given: dict[str, Any] = {"attend": attend, "attend_with_sinks": attend}
        inputs = ModelInputs(
            token_ids=np.array(tokens),
            positions=positions,
            logit_rows=wanted,
            rope_positions=positions + rope_offset,
            recur=ReferenceRecur(),
            input_embeddings=seq_inputs.dense_embeddings(len(tokens), width) if width else None,
            lora_slots=np.full(len(tokens), seq_inputs.adapter, object),
            **given,
        )
        with np.errstate(all="ignore"):  # Some cases overflow, or hold NaN, on purpose.
            return np.asarray(self._reference.run(inputs).logits, np.float32)

    @cached_property
    def _reference(self) -> ModelStep[Any]:
        return self._build(ReferenceOps(), lambda: None)

    def _build(self, ops: Any, on_run: Callable[[], None]) -> ModelStep[Any]:
        built, layer, state = [], -1, -1
        for case in self.cases:
            load = Loader(ops, case.name, self)
            compute = case.build(load)
            if load.head is None:
                # No op of 1.0 joins tensors, so a matrix of ones and zeros places each case.
                shape = self._width, self.shapes.width(case.width)
                placing = np.eye(*shape, -self.columns[case.name].start, np.float32)
                placing[:, case.width :] = 0
                compute, load.head = _padded(load, compute, case, shape[1]), load.matrix(placing)
            layer += case.layer is not None
            state += case.state is not None
            built.append((compute, load.head, _arguments(case, layer, state), case.at_logit_rows))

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


def _padded(load: Loader, compute: Compute, case: Case, width: int) -> Compute:
    """To a width that the platform's `linear` takes. Only cases with primitives need it."""
    if width == case.width:
        return compute
    ops, zeros = load.ops, load.constant(np.zeros((INPUT_VOCAB, width - case.width)))
    return lambda ids, *rest: ops.concat([compute(ids, *rest), ops.take_rows(zeros, ids)])


def _arguments(case: Case, layer: int, state: int) -> Callable[[ModelInputs[Any]], tuple[Any, Any]]:
    """Picks the case's positions and its layer from the inputs of a step."""
    positions = next((_INPUTS[one] for one in case.requires if one in _INPUTS), "positions")
    attend = "attend_with_sinks" if case.layer and case.layer.sinks else "attend"
    recurrent = getattr(case.state, "kind", "causal_conv") if case.state else None

    def pick(inputs: ModelInputs[Any]) -> tuple[Any, Any]:
        if recurrent:
            return inputs.positions, partial(getattr(_field(inputs, "recur"), recurrent), state)
        if case.at_logit_rows:
            return _field(inputs, positions), inputs.logit_rows
        return _field(inputs, positions), partial(_field(inputs, attend), layer)

    return pick


def _field(inputs: ModelInputs[Any], name: str) -> Any:
    value = getattr(inputs, name)
    if value is None:
        raise Failed(f"the worker calls `build_step`, and fills in `ModelInputs.{name}`", "None")
    return value
