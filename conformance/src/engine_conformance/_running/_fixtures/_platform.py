"""The platform under test: how it is configured, and where its code is. It loads no torch."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.contract import (
    Capabilities,
    Config,
    DType,
    Feature,
    ModelSpec,
    PlatformInterface,
    Probe,
    WorkerConfig,
)
from engine_conformance._core import without_unknown_features
from engine_conformance._running._assertions import Location, require
from engine_conformance._shapes import Shapes, find_shapes, nearest_limits, refusal

FINEST_FIRST: tuple[DType, ...] = ("float32", "float16", "bfloat16")
_CORE = ("engine.contract", "engine.sdk")


@dataclass(frozen=True, kw_only=True)
class PlatformUnderTest:
    name: str
    platform: PlatformInterface
    probe: Probe
    simulate: bool
    options: Mapping[str, str]
    """With the defaults filled in."""
    known_features: frozenset[Feature] = frozenset(Feature)
    """Core ignores any other that it declares, as newer than its plugin's range on core."""

    @property
    def shapes(self) -> Shapes:
        return self._negotiated[0]

    @property
    def refused_shapes(self) -> list[str]:
        return self._negotiated[1]

    def capabilities(self, model: ModelSpec | None = None, **settings: Any) -> Capabilities:
        return self._ask(model or self.shapes.model, self.shapes.limits | settings)

    def refusal(self, model: ModelSpec, **settings: Any) -> str | None:
        """Why the platform does not run this model with these settings, if it does not."""
        if reason := refusal(self._ask, model, self.shapes.limits | settings):
            return reason
        declared = self.capabilities(model, **settings)
        for key in "dtype", "kv_cache_dtype", "quantization":
            if settings.get(key) not in (None, *getattr(declared, f"{key}s")):
                return f"it does not declare the {key} {settings[key]} there"
        missing = model.requires - declared.features
        return f"it does not declare Feature.{min(missing).name}" if missing else None

    def limits(self, **wanted: int) -> dict[str, Any]:
        """The limits nearest to `wanted` that the platform takes.

        By default they are the smallest that cross a block, since it may compile for each size.
        """
        block_size = self.capabilities().block_size
        least = {
            "max_model_len": max(64, 2 * block_size),
            "max_num_seqs": 2,
            "max_num_batched_tokens": max(64, block_size),
        }
        return nearest_limits(self._ask, self.shapes, least | wanted)

    def worker_config(self, model: ModelSpec, cache_dir: Path, **settings: Any) -> WorkerConfig:
        settings = self.limits() | settings
        asked, capabilities = self.asked(**settings), self.capabilities(model, **settings)
        # As in core, a model that pools may be asked for a row for every token.
        pooled_rows = asked.max_num_batched_tokens if model.output_size else 0
        return WorkerConfig(
            **{**vars(asked), "dtype": asked.dtype or capabilities.dtypes[0]},
            model=model,
            probe=self.probe,
            capabilities=capabilities,
            max_logit_rows=max(256, asked.max_num_seqs, pooled_rows),
            cache_dir=cache_dir,
        )

    def dtypes(self) -> list[DType]:
        """The declared dtypes, the most precise first."""
        return [dtype for dtype in FINEST_FIRST if dtype in self.capabilities().dtypes]

    @property
    def package(self) -> str:
        home = type(self.platform).__module__
        return home if home.startswith("engine.") else home.partition(".")[0]

    @property
    def roots(self) -> list[str]:
        """The folders of the platform's package, or its one file."""
        top = sys.modules[self.package]
        return list(getattr(top, "__path__", None) or [str(top.__file__)])

    def first_own(self, locations: Iterable[Location]) -> Location | None:
        for location in locations:
            if location.file and any(map(Path(location.file).is_relative_to, self.roots)):
                return location
        return None

    def asked(self, **settings: Any) -> Config:
        return self._config(self.shapes.limits | settings)

    @cached_property
    def _negotiated(self) -> tuple[Shapes, list[str]]:
        return find_shapes(self._ask)

    def _config(self, settings: Mapping[str, Any]) -> Config:
        plain: dict[str, Any] = {"simulate": self.simulate, "options": self.options}
        return Config(**plain | dict(settings))

    def _ask(self, model: ModelSpec, settings: Mapping[str, Any]) -> Capabilities:
        found = self.platform.capabilities(self.probe, model, self._config(settings))
        require(
            isinstance(found, Capabilities),
            "`capabilities` returns a Capabilities",
            repr(found),
            location_of(self.platform, "capabilities"),
        )
        return without_unknown_features(self.name, found, self.known_features)


def location_of(component: object, method: str) -> Location | None:
    """Where the plugin wrote the method, or else the class. None if both are core's."""
    for written in (getattr(type(component), method, None), type(component)):
        if written is None or written.__module__.startswith(_CORE):
            continue
        try:
            return Location(
                inspect.getfile(inspect.unwrap(written)), inspect.getsourcelines(written)[1]
            )
        except (OSError, TypeError):  # Compiled code has no lines.
            continue
    return None
