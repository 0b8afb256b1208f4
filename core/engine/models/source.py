"""Joins a definition to its weights, in the worker's process.

Only `ModelSource.build` needs torch, so the modules of a definition import it where they use it.
"""

import hashlib
import json
from collections.abc import Set
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from engine.contract import Forward, ModelSource, Ops, WorkerConfig
from engine.models.checkpoints.checkpoint import DummyCheckpoint, StoredCheckpoint
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.families.parts import Parts
from engine.models.sharding import Shard, one_share

_WHOLE = Shard()
_VISION = ("vision_tower.", "multi_modal_projector.")


def model_source(
    definition: Definition,
    weights: Repository | None,
    max_model_len: int,
    shard: Shard = _WHOLE,
    config: WorkerConfig | None = None,
) -> ModelSource:
    """With no repository the weights are random. `config` says how quantized ones are read."""
    checkpoint = DummyCheckpoint() if weights is None else StoredCheckpoint(weights, config)

    def build(ops: Ops[Any]) -> Forward[Any]:
        with checkpoint.loading(shard.rank > 0, _VISION):
            return definition.build(Parts(ops, checkpoint, shard), max_model_len)

    identity = definition, checkpoint.fingerprint, max_model_len, shard
    digest = hashlib.sha256(json.dumps(identity, default=_plain, sort_keys=True).encode())
    # The code is part of the function, also between two releases.
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    spec = one_share(definition.spec, shard.ranks)
    return ModelSource(spec=spec, build=build, fingerprint=digest.hexdigest())


def _plain(value: object) -> object:
    """The same in every process, which the `repr` of a set is not."""
    if isinstance(value, Set):
        return sorted(value)
    return [type(value).__name__, vars(value)] if is_dataclass(value) else repr(value)
