"""Builds a plan into a program of the kernels, and runs that."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import WorkerConfig
from engine_native import _kernels
from engine_native._attention import Meta, kernel_layer
from engine_native._lowering import Argument, Plan


class CompiledStep:
    """Its result is a view that lasts until the next call."""

    def __init__(
        self,
        config: WorkerConfig,
        backend: _kernels.Backend,
        plan: Plan,
        weights: NDArray[np.uint8],
    ) -> None:
        # The program has only the addresses of the weights and the caches.
        self.weights = weights
        self._caches: Sequence[NDArray[np.uint8]] = ()
        self._program = program = _kernels.Program(backend, config.max_logit_rows)
        parameters = [_parameter(place, weights) for place in plan["parameters"]]
        for width, axis in plan["buffers"]:
            program.add_buffer(width, _kernels.Axis[axis])
        for layer in config.model.layers:
            program.add_layer(kernel_layer(layer, config))
        for op, arguments in plan["calls"]:
            getattr(program, op)(*(_decoded(argument, parameters) for argument in arguments))
        self._logits = program.result(_decoded(plan["result"], ()), config.max_logit_rows)

    def __call__(
        self,
        token_ids: NDArray[np.int32],
        positions: NDArray[np.int32],
        logit_rows: NDArray[np.int32],
        meta: Meta,
        caches: Sequence[NDArray[np.uint8]],
    ) -> NDArray[np.float32]:
        if caches is not self._caches:
            for layer, cache in enumerate(caches):
                self._program.set_cache(layer, cache)
            self._caches = caches
        self._program.run(token_ids, positions, logit_rows, *meta)
        return self._logits[: len(logit_rows)]


def kernel_layout(layout: Mapping[str, Any]) -> _kernels.Layout:
    return _kernels.Layout(**{**layout, "type": _kernels.FloatType[layout["type"]]})


def _parameter(place: Mapping[str, Any], weights: NDArray[np.uint8]) -> object:
    data = weights[place["start"] : place["end"]]
    if "layout" not in place:
        return data.view(np.float32)
    return _kernels.Matrix(kernel_layout(place["layout"]), data, place["count"])


def _decoded(argument: Argument, parameters: Sequence[object]) -> Any:
    match argument:
        case ["view", buffer, offset, width]:
            return _kernels.View(buffer, offset, width)
        case ["parameter", index]:
            return parameters[index]
        case ["plain", value]:
            return value
    enum, name = argument
    return getattr(_kernels, enum)[name]
