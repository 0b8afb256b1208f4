"""From an adapter's files to the matrices that `SupportsLora.load_lora` takes."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from engine.contract import LoraMatrices, WorkerConfig
from engine.models.checkpoints.metadata import MetadataCheckpoint
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter, AdapterTensor, LowRank
from engine.models.lora.config import MERGE_WITH_PEFT
from engine.models.lora.matching import OTHER_BASE, changes_by_key
from engine.models.lora.names import tensor_key
from engine.models.lora.targets import Target, slice_matrices
from engine.models.weight_sizes import dry_build

Matrices = Mapping[str, Sequence[LoraMatrices | None]]


def lora_targets(definition: Definition, config: WorkerConfig) -> dict[str, Target]:
    """This rank's targets, from a dry build: a plugin with a cached graph builds no model."""
    lora = dry_build(definition, MetadataCheckpoint(None, ()), config).lora
    return lora.targets if lora else {}


def merge_instead(adapter: Adapter) -> str:
    return f"Merge it at load instead: engine serve {adapter.path}"


class AdapterLoader:
    """Loads adapters for one rank, with an LRU cache of them in host memory."""

    def __init__(self, definition: Definition, config: WorkerConfig, kept: int) -> None:
        assert config.model.lora is not None
        self._definition, self._features = definition, config.model.requires
        self._max_rank, self._cache_size = config.model.lora.max_rank, kept
        self._targets = lora_targets(definition, config)
        self._shapes = {
            self._key(part[0].module): part[0].shape
            for target in self._targets.values()
            for part in target.parts
        }
        self._cache: OrderedDict[bytes, Matrices] = OrderedDict()

    def matrices(self, adapter: Adapter) -> Matrices:
        if adapter.digest not in self._cache:
            self._cache[adapter.digest] = self._read(adapter)
        self._cache.move_to_end(adapter.digest)
        matrices = self._cache[adapter.digest]
        while len(self._cache) > self._cache_size:
            self._cache.popitem(last=False)
        return matrices

    def check(self, adapter: Adapter) -> dict[str, AdapterTensor]:
        """Validates the adapter, and returns its full tensors by key, for `check_copies`."""
        updates, full = self._split_changes(adapter)
        for update in updates.values():
            if not all(np.isfinite(matrix.read()).all() for matrix in (update.a, update.b)):
                raise adapter.error(
                    f"has values that are not finite in {update.a.name} or its lora_B",
                    "Its training diverged: use an earlier checkpoint.",
                )
        return full

    def _read(self, adapter: Adapter) -> Matrices:
        full = {
            key: LoraMatrices(a=update.a.read(), b=update.b.read() * np.float32(update.scale))
            for key, update in self._split_changes(adapter)[0].items()
        }
        adapter.check_unchanged()
        found = {}
        for name, target in self._targets.items():
            modules = [full.get(self._key(part[0].module)) for part in target.parts]
            if any(modules):
                pairs = zip(target.parts, modules, strict=True)
                found[name] = [module and slice_matrices(part, module) for part, module in pairs]
        return found

    def _split_changes(
        self, adapter: Adapter
    ) -> tuple[dict[str, LowRank], dict[str, AdapterTensor]]:
        updates, full = {}, {}
        changes = changes_by_key(adapter, self._definition, self._features)
        for key, (name, change) in changes.items():
            if change.full:
                full[key] = change.full
            if update := change.update:
                module = name.removesuffix(".weight")
                if key not in self._shapes or update.is_embedding:
                    raise _no_target(adapter, module, update)
                if update.shape != self._shapes[key]:
                    shapes = f"{list(update.shape)}, not {list(self._shapes[key])}"
                    raise adapter.error(f"expects {module} to have the shape {shapes}", OTHER_BASE)
                updates[key] = update
        if (rank := max((u.rank for u in updates.values()), default=0)) > self._max_rank:
            raise adapter.error(
                f"has the rank {rank}, and --max-lora-rank is {self._max_rank}",
                f"Start with --max-lora-rank {rank}.",
            )
        return updates, full

    def _key(self, module: str) -> str:
        return tensor_key(f"{module}.weight", self._definition.aliases)


def _no_target(adapter: Adapter, module: str, update: LowRank) -> Exception:
    if update.is_embedding:
        kind, remedy = "an embedding", merge_instead(adapter)
    elif ".experts" in module:
        kind, remedy = "an expert", merge_instead(adapter)
    elif module.endswith("kv_b_proj"):
        kind, remedy = "part of latent attention", merge_instead(adapter)
    elif module.endswith(("score", "classifier")):
        kind, remedy = "a classifier", MERGE_WITH_PEFT
    else:
        return adapter.error(f"changes {module}, which is not a linear layer here", OTHER_BASE)
    return adapter.error(
        f"changes {module}, which is {kind}: that is not implemented with --enable-lora", remedy
    )
