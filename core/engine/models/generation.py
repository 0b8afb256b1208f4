"""A model's generation_config.json: its EOS ids and its default sampling parameters."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine._errors import ConfigError, RequestError
from engine._params import SamplingParams
from engine.models.checkpoints.repository import Repository

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"
_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
_OVERRIDDEN_NAMES = _SAMPLING_NAMES | {
    name: name for name in ("presence_penalty", "frequency_penalty", "skip_special_tokens")
}

# These change the output of transformers' `generate`. Each has the value that turns it off.
_NOT_IMPLEMENTED: dict[str, object] = {
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


@dataclass(frozen=True)
class GenerationDefaults:
    end_ids: frozenset[int]
    sampling: dict[str, Any]
    """Keywords of `SamplingParams`, used where a request does not set them."""
    max_tokens_limit: int | None = None
    """The operator's `max_new_tokens`, which as in vLLM also caps what a request asks for."""

    def overridden(self, overrides: Mapping[str, Any] | None) -> "GenerationDefaults":
        """Applies --override-generation-config, in which null removes a default."""
        overrides = overrides or {}
        if unknown := overrides.keys() - _OVERRIDDEN_NAMES.keys():
            raise ConfigError(
                f"--override-generation-config has {min(unknown)}, which is not implemented. "
                f"Its keys are: {', '.join(_OVERRIDDEN_NAMES)}."
            )
        changes = {_OVERRIDDEN_NAMES[name]: value for name, value in overrides.items()}
        try:
            SamplingParams(**_without_nulls(changes))
        except RequestError as error:
            raise ConfigError(f"In --override-generation-config: {error}") from error
        sampling = _without_nulls(self.sampling | changes)
        return replace(self, sampling=sampling, max_tokens_limit=changes.get("max_tokens"))


def generation_defaults(
    repository: Repository, eos_token_id: Any, source: str
) -> GenerationDefaults:
    """`eos_token_id` is that of config.json, and `source` the value of --generation-config.

    End ids are always the model's own.
    """
    config = repository.read_json(_FILE) or {}
    end_ids: set[int] = set()
    for ids in (config.get("eos_token_id"), eos_token_id):
        end_ids.update([ids] if isinstance(ids, int) else ids or ())
    if source == "vllm":
        config = {}
    elif source != "auto":
        if not (Path(source) / _FILE).is_file():
            raise ConfigError(
                f"--generation-config must be auto, vllm or a folder with {_FILE}, not {source!r}."
            )
        config = Repository(source).read_json(_FILE) or {}
    if ignored := [
        key for key, off in _NOT_IMPLEMENTED.items() if config.get(key) not in (None, off)
    ]:
        logger.warning(
            "These settings in %s are not applied, so outputs may differ from transformers': %s. "
            "A request can rule tokens out with logit_bias or bad_words.",
            _FILE,
            ", ".join(ignored),
        )
    sampling = {ours: config.get(theirs) for theirs, ours in _SAMPLING_NAMES.items()}
    return GenerationDefaults(frozenset(end_ids), _without_nulls(sampling))


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
