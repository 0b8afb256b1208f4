"""Accepts or refuses the vLLM flags and keywords that the engine lacks, by `_vllm_flags.toml`."""

import json
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine._errors import ConfigError

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
ALIASES: dict[str, str] = {alias: f"--{name}" for alias, name in _TABLE["aliases"].items()}


@dataclass(frozen=True)
class VllmFlag:
    kind: str
    """One of switches, values, lists and json."""
    reason: str | None = None
    """Why other values than `accepted` are refused. None accepts every value."""
    accepted: tuple[Any, ...] = ()
    """The values, or the keys of its JSON, that ask for what the engine does anyway."""

    @property
    def is_always_refused(self) -> bool:
        return self.reason is not None and not self.accepted

    def refusal(self, name: str, value: object) -> str | None:
        """The error message, if the value is refused. It omits the value, which may be a secret."""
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
VLLM_LOAD_FORMATS: tuple[str, ...] = tuple(_TABLE["values_without_effect"]["load-format"])


def without_vllm_flags(
    keywords: Mapping[str, Any], display: Callable[[str], str] = str
) -> tuple[dict[str, Any], str | None]:
    """The engine's own keywords, and one warning that names those without effect.

    Raises `ConfigError` for those that are refused. `display` gives a name as the user wrote it.
    """
    own = {name: value for name, value in keywords.items() if name not in VLLM_FLAGS}
    vllm = {name: v for name, v in keywords.items() if name in VLLM_FLAGS and v is not None}
    refusals = [VLLM_FLAGS[name].refusal(display(name), value) for name, value in vllm.items()]
    if any(refusals):
        raise ConfigError(" ".join(filter(None, refusals)))
    if backend := vllm.pop("data_parallel_backend", None):
        if own.get("distributed_executor_backend") not in (None, backend):
            both = map(display, ("data_parallel_backend", "distributed_executor_backend"))
            raise ConfigError(f"{' and '.join(both)} are one setting here. Keep one.")
        own["distributed_executor_backend"] = backend
    unused = list(map(display, vllm))
    if own.get("load_format") in VLLM_LOAD_FORMATS:
        unused.append(f"{display('load_format')} {own.pop('load_format')}")
    if _is_ignorable_speculation(own.get("speculative_config")):
        del own["speculative_config"]
        unused.append(f"{display('speculative_config')} (the only method here is ngram)")
    verb = "has" if len(unused) == 1 else "have"
    return own, f"{', '.join(unused)} {verb} no effect here." if unused else None


def _is_ignorable_speculation(config: object) -> bool:
    """Whether it names a method that the engine lacks, and that would not change the output."""
    if not isinstance(config := _parsed(config), Mapping):
        return False
    # Without a method, vLLM finds it from the model.
    implied = "ngram" if config.get("model") in (None, "ngram") else "draft_model"
    method = str(config.get("method") or implied)
    methods = _TABLE["values_without_effect"]["speculative-config"]
    is_lossless = config.get("rejection_sample_method", "standard") in ("standard", "block")
    is_lossless &= config.get("acceptance_method", "rejection_sampler") == "rejection_sampler"
    return is_lossless and (method in methods or method.endswith("_mtp"))


def _parsed(value: object) -> object:
    """A flag's text as the keyword of `LLM` would have it."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
