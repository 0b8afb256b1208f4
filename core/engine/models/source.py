"""Joins a definition to its weights, in the worker's process."""

import hashlib
from pathlib import Path
from typing import Any

from engine.contract import Forward, ModelSource, Ops
from engine.models.checkpoint import DummyCheckpoint, SafetensorsCheckpoint
from engine.models.family import Definition
from engine.models.repository import Repository


def model_source(
    definition: Definition, weights: Repository | None, max_model_len: int
) -> ModelSource:
    """With no repository the weights are random."""
    checkpoint = DummyCheckpoint() if weights is None else SafetensorsCheckpoint(weights)

    def build(ops: Ops[Any]) -> Forward[Any]:
        with checkpoint.loading():
            return definition.build(ops, checkpoint, max_model_len)

    digest = hashlib.sha256(repr((definition, checkpoint.fingerprint, max_model_len)).encode())
    # The code is part of the function, also between two releases.
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return ModelSource(spec=definition.spec, build=build, fingerprint=digest.hexdigest())
