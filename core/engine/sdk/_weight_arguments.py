"""Makes a model's weights an argument of its step.

A model closes over what the ops return at load, and a tracing compiler would copy all that into
each executable. So the model gets placeholders, which are looked up in the step's argument.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.contract import ModelInputs, ModelOutputs, ModelSource, Weight

FunctionalModel = Callable[[Sequence[Any], ModelInputs[Any]], ModelOutputs[Any]]


def build_with_weights(source: ModelSource, ops: Any) -> tuple[FunctionalModel, list[Any]]:
    """A model that holds no weights, and the weights as `ops` placed them."""
    table = _WeightTable()
    model = source.build_step(table.wrap(ops))
    placed, table.weights = table.weights, []

    def run(weights: Sequence[Any], inputs: ModelInputs[Any]) -> ModelOutputs[Any]:
        table.weights = list(weights)
        try:
            return model(
                replace(
                    inputs,
                    attend=table.wrap(inputs.attend),
                    attend_with_sinks=table.wrap(inputs.attend_with_sinks),
                    recur=table.wrap(inputs.recur),
                )
            )
        finally:
            table.weights = []  # Under a tracing compiler they are valid for this call only.

    return run, placed


@dataclass(frozen=True)
class _Placeholder:
    index: int


class _WeightTable:
    def __init__(self) -> None:
        self.weights: list[Any] = []

    def wrap(self, target: Any) -> Any:
        return None if target is None else _Proxy(target, self)

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = function(
            *map(self._look_up, arguments),
            **{name: self._look_up(value) for name, value in keywords.items()},
        )
        placed = any(isinstance(value, Weight) for value in (*arguments, *keywords.values()))
        return self.keep(result) if placed else result

    def keep(self, result: Any) -> _Placeholder:
        self.weights.append(result)
        return _Placeholder(len(self.weights) - 1)

    def _look_up(self, value: Any) -> Any:
        return self.weights[value.index] if isinstance(value, _Placeholder) else value


class _Proxy:
    """Stands for a function, or an object with methods, and passes each call through the table."""

    def __init__(self, target: Any, table: _WeightTable) -> None:
        self.__wrapped__, self._table = target, table

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._table.call(self.__wrapped__, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        method = self._table.wrap(getattr(self.__wrapped__, name))
        if name == "lora_target":  # It places arrays too, but is handed no `Weight`.
            return lambda *arguments, **keywords: self._table.keep(method(*arguments, **keywords))
        return method
