"""A model that ends early: one of its values takes the place of the logits.

Logprobs are all that a worker gives back, so this reads values even from a compiled graph.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from engine.contract import (
    Feature,
    LayerSpec,
    ModelInputs,
    ModelOutputs,
    ModelSource,
    ModelSpec,
    Weight,
    WorkerConfig,
)
from engine_conformance._real_model._intercepting import (
    ATTENTION_OPS,
    RECURRENT_OPS,
    Interceptor,
    Op,
    StepFunction,
)
from engine_conformance._real_model._recording import Recording, Value


class CannotFlatten(Exception):
    """The plugin's ops cannot make heads into one row."""


class _Reached(Exception):
    pass


class TruncatedModel(Interceptor):
    def __init__(
        self, value: Value, recording: Recording, config: WorkerConfig, adds_dummy_layer: bool
    ) -> None:
        """`recording` is in bfloat16, where it shows which values are float32 in any dtype.

        Without `adds_dummy_layer` that layer's result is dropped, which a graph may not survive.
        """
        self._adds_dummy_layer = adds_dummy_layer
        self._value, self._width = value, math.prod(value.row_shape)
        self._has_primitives = Feature.PRIMITIVES in config.capabilities.features
        self._runs_torch = Feature.TORCH_MODULES in config.model.requires
        self._needed = {n for n, call in recording.first_uses.items() if call <= value.call}
        called = recording.ops_called[: value.call + 1]
        layers = config.model.layers[: sum(op in ATTENTION_OPS for op in called)]
        states = config.model.states[: sum(op in RECURRENT_OPS for op in called)]
        self.dummy_layer = None if layers else _plain(config.model.layers[0])
        """Every model has attention. If this one ends before any, a layer of zeros is added."""
        spec = replace(
            config.model,
            vocab_size=self._width,
            layers=_renumbered([self.dummy_layer] if self.dummy_layer else layers),
            states=states,
        )
        self.config = replace(config, model=self._with_what_it_needs(spec))
        self._placed = self._calls = 0
        self._routing: Any = None

    def around(self, source: ModelSource) -> ModelSource:
        fingerprint = f"{source.fingerprint}-{self._value.call}-{self._value.output}"
        return replace(super().around(source), spec=self.config.model, fingerprint=fingerprint)

    def place(self, name: str, op: Op, weight: Weight) -> Any:
        self._placed += 1
        return op(weight) if self._runs_torch or self._placed - 1 in self._needed else None

    def built(self) -> None:
        self._placed = 0
        if layer := self.dummy_layer:
            inner = (layer.heads + 2 * layer.kv_heads) * layer.head_size
            self._into = self.ops.matrix(_zeros(inner, self._width))
            self._out_of = self.ops.matrix(_zeros(self._width, layer.heads * layer.head_size))

    def call(self, name: str, op: Op, arguments: Sequence[Any]) -> Any:
        result = op(*arguments)
        if name == "dispatch":
            self._routing = result[1]
        if self._calls == self._value.call:
            raise _Reached(result if self._value.output is None else result[self._value.output])
        self._calls += 1
        return result

    def run(self, step: StepFunction, inputs: ModelInputs[Any]) -> ModelOutputs[Any]:
        self._calls = 0
        try:
            super().run(step, inputs)
        except _Reached as reached:
            return ModelOutputs(logits=self._as_logits(reached.args[0], inputs))
        raise AssertionError("the model made other calls than on the reference")

    def _as_logits(self, x: Any, inputs: ModelInputs[Any]) -> Any:
        ops, value = self.ops, self._value
        if len(value.row_shape) > 1:
            x = self._flattened(x)
        if value.is_routed:
            x = ops.combine(x, self._routing)
        if value.is_float32 and self._has_primitives:
            x = ops.to_activation_dtype(x)
        if layer := self.dummy_layer:
            counts = layer.heads, layer.kv_heads, layer.kv_heads
            heads = ops.split_heads(ops.linear(x, self._into, None), counts, layer.head_size)
            zeros = ops.linear(inputs.attend(0, *heads), self._out_of, None)
            x = ops.add(x, zeros) if self._adds_dummy_layer else x
        return x if value.rows == "logit_rows" else ops.take_rows(x, inputs.logit_rows)

    def _flattened(self, x: Any) -> Any:
        if self._has_primitives:
            return self.ops.reshape(x, [self._width])
        if hasattr(x, "reshape"):  # torch, numpy and their like.
            return x.reshape(-1, self._width)
        raise CannotFlatten

    def _with_what_it_needs(self, spec: ModelSpec) -> ModelSpec:
        if self._has_primitives and (self._value.is_float32 or len(self._value.row_shape) > 1):
            return replace(spec, requires=spec.requires | {Feature.PRIMITIVES})
        return spec


def _plain(layer: LayerSpec) -> LayerSpec:
    size = 128 if layer.latent_size else layer.head_size
    return replace(layer, head_size=size, sinks=False, latent_size=None)


def _renumbered(layers: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
    groups = sorted({layer.cache_group for layer in layers})
    return tuple(replace(layer, cache_group=groups.index(layer.cache_group)) for layer in layers)


def _zeros(*shape: int) -> Weight:
    return Weight(name="zeros", shape=shape, read=lambda: torch.zeros(shape))
