"""The settings of speculative decoding."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from engine._errors import ConfigError

_EXAMPLE = """'{"method": "ngram", "num_speculative_tokens": 8}'"""
_MOST = 64


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """The keys of `--speculative-config`, as vLLM names them."""

    num_speculative_tokens: int = 8
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2

    @classmethod
    def parse(cls, config: Mapping[str, Any] | str) -> Self:
        try:
            given: dict[str, Any] = dict(json.loads(config) if isinstance(config, str) else config)
        except (ValueError, TypeError) as error:
            raise _refusal("is not a JSON object") from error
        if (method := given.pop("method", None)) != "ngram":
            raise _refusal(f"has the method {method!r}, and only ngram is implemented")
        for key, value in given.items():
            if key not in {item.name for item in fields(cls)}:
                raise _refusal(f"has {key}, which is not implemented")
            if type(value) is not int or not 1 <= value <= _MOST:
                raise _refusal(f"needs {key} to be an integer from 1 to {_MOST}")
        # One bound alone moves the other as far as it must.
        least = given.get("prompt_lookup_min", cls.prompt_lookup_min)
        most = given.setdefault("prompt_lookup_max", max(least, cls.prompt_lookup_max))
        if given.setdefault("prompt_lookup_min", min(least, most)) > most:
            raise _refusal("has prompt_lookup_min above prompt_lookup_max")
        return cls(**given)


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"--speculative-config {problem}. Write it as in {_EXAMPLE}.")
