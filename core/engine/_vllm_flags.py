"""What becomes of a flag or keyword of vLLM's that the engine lacks. `_vllm_flags.toml` decides."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
SPELLINGS: dict[str, str] = {short: f"--{name}" for short, name in _TABLE["spellings"].items()}


@dataclass(frozen=True)
class VllmFlag:
    kind: str
    """One of switches, values, lists and json."""
    reason: str | None = None
    """Why a value is refused. Without one, none is."""
    accepted: tuple[Any, ...] = ()
    """The values, or the keys of its JSON, that ask for what the engine does anyway."""

    @property
    def is_always_refused(self) -> bool:
        return self.reason is not None and not self.accepted

    def refusal(self, name: str, value: object) -> str | None:
        """The value is left out of the message, since it may be a secret."""
        if self.reason is None:
            return None
        if self.kind == "json":
            value = _parsed(value)
            if isinstance(value, Mapping) and value.keys() <= set(self.accepted):
                return None
            problem = f"is implemented only with the keys {', '.join(self.accepted)}"
        elif any(_parsed(value) == _parsed(accepted) for accepted in self.accepted):
            return None
        elif self.kind == "values" and self.accepted:
            problem = f"is implemented only as {' or '.join(self.accepted)}"
        else:
            problem = "is not implemented"
        return f"{name} {problem}: {self.reason}. Remove it."


def _flags() -> Iterator[tuple[str, VllmFlag]]:
    for group in _TABLE["without_effect"].values():
        for kind, names in group.items():
            yield from ((name, VllmFlag(kind)) for name in names)
    for group in _TABLE["refused"].values():
        for name, accepted in group.items():
            match accepted:
                case bool():
                    yield name, VllmFlag("switches", group["reason"], (accepted,))
                case list():
                    yield name, VllmFlag("values", group["reason"], tuple(accepted))
                case {"keys": keys}:
                    yield name, VllmFlag("json", group["reason"], tuple(keys))


VLLM_FLAGS = {name.replace("-", "_"): flag for name, flag in _flags()}
OTHER_LOADERS: tuple[str, ...] = tuple(_TABLE["values_without_effect"]["load-format"])


def is_other_speculation(config: object) -> bool:
    """Whether it names a drafter that the engine lacks, and that would not change the output."""
    if not isinstance(config := _parsed(config), Mapping):
        return False
    # Without a method, vLLM finds it from the model.
    model = config.get("model")
    method = str(config.get("method") or (model not in (None, "ngram") and "draft_model"))
    methods = _TABLE["values_without_effect"]["speculative-config"]
    is_lossless = config.get("rejection_sample_method", "standard") in ("standard", "block")
    is_lossless &= config.get("acceptance_method", "rejection_sampler") == "rejection_sampler"
    return is_lossless and (method in methods or method.endswith("_mtp"))


def _parsed(value: object) -> object:
    """A flag's text as the keyword of `LLM` would have it."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
