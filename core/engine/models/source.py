"""Joins a definition to its weights, in the worker's process.

Only `ModelSource.build` needs torch, so the modules of a definition import it where they use it.
"""

import hashlib
import json
from collections.abc import Set
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from engine.contract import Feature, Forward, ModelSource, Ops, WorkerConfig
from engine.models.checkpoints.checkpoint import DummyCheckpoint, StoredCheckpoint
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.layers.builder import Builder
from engine.models.lora.merging import with_adapter
from engine.models.sharding import Shard

_UNSHARDED = Shard()


def model_source(
    definition: Definition,
    weights: Repository | None,
    max_model_len: int,
    shard: Shard = _UNSHARDED,
    config: WorkerConfig | None = None,
) -> ModelSource:
    """With no repository the weights are random. With no config the ops must have every feature."""
    base = DummyCheckpoint() if weights is None else StoredCheckpoint(weights, config)
    checkpoint = with_adapter(base, definition, config)
    spec = config.model if config else definition.share(shard.ranks, frozenset(Feature))

    def build(ops: Ops[Any]) -> Forward[Any]:
        builder = Builder(
            ops=ops,
            checkpoint=checkpoint,
            shard=shard,
            hidden_size=spec.hidden_size,
            max_model_len=max_model_len,
            features=spec.requires,
            aliases=definition.aliases,
        )
        with checkpoint.loading(shard.rank > 0, definition.unused):
            forward = definition.build(builder)
        return builder.lora.around(forward) if spec.lora and builder.lora else forward

    identity = definition, spec, checkpoint.fingerprint, max_model_len, shard
    digest = hashlib.sha256(json.dumps(identity, default=_to_json, sort_keys=True).encode())
    # Compiled graphs depend on the model code, which also changes between releases.
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return ModelSource(spec=spec, build=build, fingerprint=digest.hexdigest())


def _to_json(value: object) -> object:
    """A JSON form that is the same in every process, which the `repr` of a set is not."""
    if isinstance(value, Set):
        return sorted(value)
    return [type(value).__name__, vars(value)] if is_dataclass(value) else repr(value)
