"""What a model's authors advise for generating with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine._errors import ConfigError
from engine.models.checkpoints.repository import Repository

_FILE = "generation_config.json"
_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationDefaults:
    end_ids: frozenset[int]
    sampling: dict[str, Any]
    """Keywords of `SamplingParams`, for what a request leaves unsaid."""


def generation_defaults(
    repository: Repository, eos_token_id: Any, source: str
) -> GenerationDefaults:
    """`eos_token_id` is that of config.json, and `source` the value of --generation-config.

    End ids are always the model's own.
    """
    advice = repository.read_json(_FILE) or {}
    end_ids: set[int] = set()
    for ids in (advice.get("eos_token_id"), eos_token_id):
        end_ids.update([ids] if isinstance(ids, int) else ids or ())
    if source == "vllm":
        advice = {}
    elif source != "auto":
        if not (Path(source) / _FILE).is_file():
            raise ConfigError(
                f"--generation-config must be auto, vllm or a folder with {_FILE}, not {source!r}."
            )
        advice = Repository(source).read_json(_FILE) or {}
    sampling = {
        ours: advice[theirs]
        for theirs, ours in _SAMPLING_NAMES.items()
        if advice.get(theirs) is not None
    }
    return GenerationDefaults(frozenset(end_ids), sampling)
