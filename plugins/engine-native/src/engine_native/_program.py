"""Builds a plan into a program of the kernels, and runs that."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import Batch, WorkerConfig
from engine_native import _kernels
from engine_native._attention import Meta, kernel_layer
from engine_native._estimate import max_span
from engine_native._layouts import kernel_matrices
from engine_native._lora import Adapters
from engine_native._lowering import Argument, Plan
from engine_native._recurrence import kernel_state


class CompiledStep:
    """Its result is a view that lasts until the next call."""

    def __init__(
        self,
        config: WorkerConfig,
        backend: _kernels.Backend,
        plan: Plan,
        weights: NDArray[np.uint8],
    ) -> None:
        # The program holds raw pointers, so the weights, caches and slots are kept alive here.
        self._weights = weights
        self.file_bytes = 0 if plan.get("is_in_memory") else weights.nbytes
        self._memory: object = None
        self._program = program = _kernels.Program(
            backend, config.max_logit_rows, plan["max_top_k"], max_span(config)
        )
        self.adapters = adapters = Adapters(config, backend)
        parameters = [_parameter(entry, weights) for entry in plan["parameters"]]
        for width, axis in plan["buffers"]:
            program.add_buffer(width, _kernels.Axis[axis])
        for layer in config.model.layers:
            program.add_layer(kernel_layer(layer, config), layer.cache_group)
        for state in config.model.states:
            program.add_state(kernel_state(state))
        for op, arguments in plan["calls"]:
            getattr(program, op)(*(_decode(x, parameters, adapters) for x in arguments))
        self._logits = program.result(_decode(plan["result"], (), adapters), config.max_logit_rows)

    def attach(
        self, caches: Sequence[NDArray[np.uint8]], slots: Sequence[NDArray[np.float32]]
    ) -> None:
        """Gives each attention layer its cache, and each recurrent layer its slots."""
        for layer, cache in enumerate(caches):
            self._program.set_cache(layer, cache)
        for state, memory in enumerate(slots):
            self._program.set_slots(state, memory)
        self._memory = caches, slots

    def __call__(
        self, token_ids: NDArray[np.int32], batch: Batch, meta: Meta
    ) -> NDArray[np.float32]:
        """`token_ids` are the batch's, with the carried ones filled in."""
        self._program.run(
            token_ids,
            batch.positions,
            batch.positions if batch.rope_positions is None else batch.rope_positions,
            batch.logit_rows,
            *meta,
            batch.read_slots,
            batch.write_slots,
            batch.attention_ends,
            batch.input_embeddings,
            batch.embedding_rows,
            batch.lora_slots,
        )
        return self._logits[: len(batch.logit_rows)]


def _parameter(entry: Mapping[str, Any], weights: NDArray[np.uint8]) -> object:
    data = weights[entry["start"] : entry["end"]]
    if "layouts" not in entry:
        return data.view(np.float32)
    matrices = kernel_matrices(entry, data)
    return matrices if entry["is_stack"] else matrices[0]


def _decode(argument: Argument, parameters: Sequence[object], adapters: Adapters) -> Any:
    match argument:
        case ["view", buffer, offset, width]:
            return _kernels.View(buffer, offset, width)
        case ["parameter", index]:
            return parameters[index]
        case ["broadcast", *fields]:
            return _kernels.Broadcast(*fields)
        case ["target", *fields]:
            return adapters.target(*fields)
        case ["plain", value]:
            return value
    enum, name = argument
    return getattr(_kernels, enum)[name]
