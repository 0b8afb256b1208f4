"""Checks the full tensors in an adapter. PEFT saves embeddings even if they were not trained."""

from collections.abc import Mapping

import numpy as np

from engine.contract import Weight
from engine.models.checkpoints.dequantizer import Dequantizer, QuantizedWeight
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.stored import stored_files, stored_weights
from engine.models.checkpoints.weights import sliced
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter, AdapterTensor
from engine.models.lora.loader import merge_instead
from engine.models.lora.names import tensor_key

_HEAD, _EMBEDDINGS = "lm_head.weight", ("embed_tokens.weight", "wte.weight", "embeddings.weight")
_CHUNK_ROWS = 4096
# A row's relative error from rounding it to bfloat16, and to 4 bits.
_ROUNDED, _QUANTIZED = 2**-8, 0.25


def check_copies(
    adapter: Adapter,
    full: Mapping[str, AdapterTensor],
    definition: Definition,
    weights: Repository | None,
) -> None:
    """With --enable-lora an adapter cannot replace a tensor, so each must equal the model's."""
    own: dict[str, Weight] = {}
    trained = adapter.config.trained_modules
    if full and weights and not trained:
        stored, _ = stored_weights(
            weights,
            stored_files(weights),
            Dequantizer(),
            lambda name: not tensor_key(name, definition.aliases).startswith(definition.unused),
        )
        own = {tensor_key(name, definition.aliases): item for name, item in stored.items()}
        if table := next((item for key, item in own.items() if key.endswith(_EMBEDDINGS)), None):
            own.setdefault(_HEAD, table)
    cause = f"see {trained} in its configuration" if trained else "this model has another"
    for key, tensor in full.items():
        if key not in own or not _is_copy(tensor, own[key]):
            raise adapter.error(
                f"replaces {tensor.name} ({cause}), which is not implemented with --enable-lora",
                merge_instead(adapter),
            )


def _is_copy(tensor: AdapterTensor, weight: Weight) -> bool:
    if tensor.shape != weight.shape or len(weight.shape) != 2:
        return False
    values, count = tensor.read(), weight.shape[0]
    tolerance = _QUANTIZED if isinstance(weight, QuantizedWeight) else _ROUNDED
    for start in range(0, count, _CHUNK_ROWS):
        rows = sliced(weight, range(start, min(start + _CHUNK_ROWS, count))).read_numpy()
        error, size = (
            np.linalg.norm(x, axis=1) for x in (values[start:][:_CHUNK_ROWS] - rows, rows)
        )
        # The slack is for rows that are nearly zero, which no training ever reached.
        if not (error <= tolerance * (size + size.mean() / 100)).all():
            return False
    return True
