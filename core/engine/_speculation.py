"""The settings of speculative decoding."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from engine._errors import ConfigError

_EXAMPLE = """'{"method": "ngram", "num_speculative_tokens": 8}'"""
_MAX_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """The keys of `--speculative-config`, as vLLM names them."""

    num_speculative_tokens: int = 8
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        given = dict(config)
        if (method := given.pop("method", None)) != "ngram":
            raise _error(f"has the method {method!r}, and only ngram is implemented")
        for key, value in given.items():
            if key not in {item.name for item in fields(cls)}:
                raise _error(f"has {key}, which is not implemented")
            if type(value) is not int or not 1 <= value <= _MAX_TOKENS:
                raise _error(f"needs {key} to be an integer from 1 to {_MAX_TOKENS}")
        # If only one bound is given, the other's default moves to keep min <= max.
        low = given.get("prompt_lookup_min", cls.prompt_lookup_min)
        high = given.setdefault("prompt_lookup_max", max(low, cls.prompt_lookup_max))
        if given.setdefault("prompt_lookup_min", min(low, high)) > high:
            raise _error("has prompt_lookup_min above prompt_lookup_max")
        return cls(**given)


def _error(problem: str) -> ConfigError:
    return ConfigError(f"--speculative-config {problem}. Write it as in {_EXAMPLE}.")
