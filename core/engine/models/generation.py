"""What a model's authors advise for generating with it."""

from dataclasses import dataclass
from typing import Any

from engine.models.repository import Repository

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


def generation_defaults(repository: Repository, config: Any) -> GenerationDefaults:
    advice = repository.read_json("generation_config.json") or {}
    end_ids: set[int] = set()
    for ids in (advice.get("eos_token_id"), getattr(config, "eos_token_id", None)):
        end_ids.update([ids] if isinstance(ids, int) else ids or ())
    sampling = {
        ours: advice[theirs]
        for theirs, ours in _SAMPLING_NAMES.items()
        if advice.get(theirs) is not None
    }
    return GenerationDefaults(frozenset(end_ids), sampling)
