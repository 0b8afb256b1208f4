"""The LoRA adapters that requests may choose. Each is checked before any request can use it."""

import json
import os
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from engine._errors import ConfigError, ModelError, RequestError
from engine._settings import Settings
from engine.contract import WorkerConfig
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter, file_stamps, find_adapter
from engine.models.lora.copies import check_copies
from engine.models.lora.loader import AdapterLoader

_MAX_CACHED = 4096
_MODULE_KEYS = {"name", "path", "base_model_name"}


class Adapters:
    """Safe to call from any thread."""

    def __init__(
        self,
        settings: Settings,
        definition: Definition,
        config: WorkerConfig,
        weights: Repository | None,
    ) -> None:
        self._settings, self._definition, self._weights = settings, definition, weights
        self._loader = AdapterLoader(definition, config, 0) if config.model.lora else None
        self._read_cached = lru_cache(_MAX_CACHED)(lambda name, path, _: self._read(name, path))
        self._lock = threading.Lock()
        # Replaced, never changed, so that readers need no lock.
        self._named: Mapping[str, Adapter] = {}
        for name, path in map(_parse_module, settings.lora_modules or ()):
            if name in self._named:
                raise ConfigError(f"--lora-modules has the name {name!r} twice. Rename one.")
            self._named = {**self._named, name: self._read(name, path)}

    @property
    def names(self) -> list[str]:
        return list(self._named)

    @property
    def all(self) -> list[Adapter]:
        return list(self._named.values())

    def named(self, name: str) -> Adapter | None:
        return self._named.get(name)

    def at(self, name: str, path: str) -> Adapter:
        """For a `LoRARequest`. A folder is read again if its files have changed."""
        try:
            return self._read_cached(name, path, tuple(file_stamps(os.path.expanduser(path))))
        except (ModelError, OSError) as error:
            raise RequestError(str(error)) from error

    def load(self, name: str, path: str, replacing: bool = False) -> None:
        """Requests that have begun keep the adapter that they began with."""
        self._check_name_unused(name, replacing)
        try:
            adapter = self._read(name, path)
        except (ModelError, OSError) as error:
            raise RequestError(str(error)) from error
        with self._lock:
            self._check_name_unused(name, replacing)
            self._named = {**self._named, name: adapter}

    def unload(self, name: str) -> bool:
        """Whether it was there."""
        with self._lock:
            rest = dict(self._named)
            found, self._named = rest.pop(name, None), rest
        return found is not None

    def _check_name_unused(self, name: str, replacing: bool) -> None:
        if name in self._named and not replacing:
            raise RequestError(
                f"The adapter {name!r} has already been loaded. To replace it, set load_inplace."
            )

    def _read(self, name: str, path: str) -> Adapter:
        if self._loader is None:
            raise RequestError(
                "LoRA adapters are off. Start with --enable-lora (enable_lora=True)."
            )
        settings, folder = self._settings, os.path.expanduser(path)
        # Absolute, since a worker on a cluster has another working directory.
        repository = Repository(
            os.path.abspath(folder) if os.path.isdir(folder) else path,
            download_dir=settings.download_dir and os.path.abspath(settings.download_dir),
            safetensors_only=settings.load_format == "safetensors",
        )
        adapter = find_adapter(name, repository)
        check_copies(adapter, self._loader.check(adapter), self._definition, self._weights)
        return adapter


def _parse_module(given: str | Mapping[str, Any]) -> tuple[str, str]:
    fields: Any = given
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            fields = json.loads(given)
        except ValueError:
            fields = {}
    elif isinstance(given, str):
        name, _, path = given.partition("=")
        fields = {"name": name, "path": path}
    name, path = fields.get("name"), fields.get("path")
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if fields.keys() - _MODULE_KEYS or not all(isinstance(x, str) and x for x in (name, path)):
        raise ConfigError(
            f"--lora-modules has {given!r}. Give NAME=PATH, or JSON with a name and a path."
        )
    return name, path
