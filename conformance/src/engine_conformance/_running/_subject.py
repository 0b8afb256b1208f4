"""The platform under test: how it is configured, and where its code is. It loads no torch."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.contract import (
    Capabilities,
    Config,
    DType,
    LayerSpec,
    ModelSpec,
    PlatformInterface,
    Probe,
    WorkerConfig,
)
from engine_conformance._running._verdicts import Place, require

FINEST_FIRST: tuple[DType, ...] = ("float32", "float16", "bfloat16")
PLAIN_LAYER = LayerSpec(heads=2, kv_heads=2, head_size=128, scale=128**-0.5)
"""Heads of 128 are the commonest, and the only ones that some fused kernels take."""
_PLAIN_MODEL = ModelSpec(
    architecture="LlamaForCausalLM", vocab_size=128, hidden_size=128, layers=(PLAIN_LAYER,)
)
_CORE = ("engine.contract", "engine.sdk")


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    platform: PlatformInterface
    probe: Probe
    simulate: bool
    options: Mapping[str, str]
    """With the defaults filled in."""

    def capabilities(self, model: ModelSpec = _PLAIN_MODEL, **settings: Any) -> Capabilities:
        found = self.platform.capabilities(self.probe, model, self.asked(**settings))
        require(
            isinstance(found, Capabilities),
            "`capabilities` returns a Capabilities",
            repr(found),
            place_of(self.platform, "capabilities"),
        )
        return found

    def limits(self) -> dict[str, Any]:
        """The least that crosses a block, since a platform may compile for each size."""
        block_size = self.capabilities().block_size
        return {
            "max_model_len": max(64, 2 * block_size),
            "max_num_seqs": 2,
            "max_num_batched_tokens": max(64, block_size),
        }

    def worker_config(self, model: ModelSpec, cache_dir: Path, **settings: Any) -> WorkerConfig:
        settings = self.limits() | settings
        asked, capabilities = self.asked(**settings), self.capabilities(model, **settings)
        return WorkerConfig(
            **{**vars(asked), "dtype": asked.dtype or capabilities.dtypes[0]},
            model=model,
            probe=self.probe,
            capabilities=capabilities,
            max_logit_rows=256,
            cache_dir=cache_dir,
        )

    def dtypes(self) -> list[DType]:
        """Those on offer, the finest first."""
        return [dtype for dtype in FINEST_FIRST if dtype in self.capabilities().dtypes]

    @property
    def roots(self) -> list[str]:
        """The folders of the platform's package, or its one file."""
        home = type(self.platform).__module__
        top = sys.modules[home if home.startswith("engine.") else home.partition(".")[0]]
        return list(getattr(top, "__path__", None) or [str(top.__file__)])

    def first_own(self, places: Iterable[Place]) -> Place | None:
        for place in places:
            if place.file and any(map(Path(place.file).is_relative_to, self.roots)):
                return place
        return None

    def asked(self, **settings: Any) -> Config:
        plain = Config(
            max_model_len=1024,
            max_num_seqs=2,
            max_num_batched_tokens=1024,
            simulate=self.simulate,
            options=self.options,
        )
        return replace(plain, **settings)


def place_of(part: object, method: str) -> Place | None:
    """Where the plugin wrote the method, or else the class. None if both are core's."""
    for written in (getattr(type(part), method, None), type(part)):
        if written is None or written.__module__.startswith(_CORE):
            continue
        try:
            return Place(
                inspect.getfile(inspect.unwrap(written)), inspect.getsourcelines(written)[1]
            )
        except (OSError, TypeError):  # Compiled code has no lines.
            continue
    return None
