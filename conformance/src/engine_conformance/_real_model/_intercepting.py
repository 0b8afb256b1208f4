"""Stands between a model and a worker's ops, whatever the worker's tensors are."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from engine.contract import ModelInputs, ModelOutputs, ModelSource, ModelStep, Weight

StepFunction = Callable[[ModelInputs[Any]], ModelOutputs[Any]]
Op = Callable[..., Any]
ATTENTION_OPS = ("attend", "attend_with_sinks")
RECURRENT_OPS = ("causal_conv", "gated_delta_rule", "selective_scan")


class Interceptor:
    """It sees each weight that is placed and each op that is called, and changes nothing."""

    ops: Any = None
    """The worker's own."""

    def place(self, name: str, op: Op, weight: Weight) -> Any:
        return op(weight)

    def call(self, name: str, op: Op, arguments: Sequence[Any]) -> Any:
        return op(*arguments)

    def run(self, step: StepFunction, inputs: ModelInputs[Any]) -> ModelOutputs[Any]:
        hook = self._called
        watched = replace(
            inputs,
            attend=partial(hook, "attend", inputs.attend),
            attend_with_sinks=partial(hook, "attend_with_sinks", inputs.attend_with_sinks),
            recur=inputs.recur and _Proxy(inputs.recur, hook),
        )
        return step(watched)

    def built(self) -> None:
        """The model's weights are placed."""

    def around(self, source: ModelSource) -> ModelSource:
        def build(ops: Any) -> ModelStep[Any]:
            self.ops = ops
            step = source.build_step(_Proxy(ops, self._called))
            self.built()
            return ModelStep(partial(self.run, step))

        return replace(source, build=build)

    def _called(self, name: str, op: Any, *arguments: Any) -> Any:
        if isinstance(arguments[0], Weight):
            return self.place(name, op, arguments[0])
        return self.call(name, op, arguments)


class _Proxy:
    def __init__(self, target: Any, hook: Op) -> None:
        self._target, self._hook = target, hook

    def __getattr__(self, name: str) -> Any:
        return partial(self._hook, name, getattr(self._target, name))


class Labels:
    """Names the calls of a step in order, by their layer, their op and their weight."""

    def __init__(self) -> None:
        self._layer: str | None = None

    def of(self, op: str, arguments: Sequence[Any], weights: Sequence[str]) -> str:
        """A call with no stored weight is in the layer of the last that had one."""
        stored = [name for name in weights if "." in name and not name.startswith("rope.")]
        if stored:
            number = re.search(r"\.(\d+)\.", stored[0])
            self._layer = number and number[1]
        if self._layer is None and op in ATTENTION_OPS:  # transformers' class calls no other op.
            return f"layer {arguments[0]}, `{op}`"
        layer = "outside the layers" if self._layer is None else f"layer {self._layer}"
        return f"{layer}, `{op}`" + (f" with {_shortened(stored[0])}" if stored else "")


def _shortened(name: str) -> str:
    """A fused weight's name lists its parts, which mostly begin alike."""
    first, *others = dict.fromkeys(name.split("+"))
    module = first.rsplit(".", 2)[0] + "."
    return " + ".join([first, *(other.removeprefix(module) for other in others)])


class CrashLocator(Interceptor):
    def __init__(self) -> None:
        self.call_in_progress: str | None = None
        self.last_read: str | None = None
        """A plugin may read its weights later, outside any op."""
        self._labels = Labels()
        self._placed: dict[int, tuple[Any, str]] = {}

    def place(self, name: str, op: Op, weight: Weight) -> Any:
        def read() -> Any:
            self.last_read = weight.name
            return weight.read()

        label = Labels().of(name, (), [weight.name])
        placed = self._noting(label, op, [replace(weight, read=read)])
        self._placed[id(placed)] = placed, weight.name
        return placed

    def call(self, name: str, op: Op, arguments: Sequence[Any]) -> Any:
        weights = [self._placed[id(x)][1] for x in arguments if id(x) in self._placed]
        return self._noting(self._labels.of(name, arguments, weights), op, arguments)

    def _noting(self, label: str, op: Op, arguments: Sequence[Any]) -> Any:
        self.call_in_progress = label
        result = op(*arguments)
        self.call_in_progress = self.last_read = None
        return result
