"""From a model's name to all that its checks need. It runs in the parent, and no plugin does."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.contract import EngineError, Feature, ModelSource, WorkerConfig
from engine_conformance._core_models import (
    Definition,
    Repository,
    model_reader,
    model_source,
    source_with,
)
from engine_conformance._real_model._layer_subset import with_fewer_layers
from engine_conformance._real_model._prompts import DECODES, prompt_lengths, random_ids, real_text
from engine_conformance._real_model._random_weights import RandomCheckpoint
from engine_conformance._results import UsageError

# Core's advice names flags that the kit does not have.
_OTHER_ADVICE = {
    "If you trust that code, add --trust-remote-code.": "The kit runs none: name another model.",
    "or run on random ones with --load-format dummy": "or drop --real-weights",
}
_SHORTEST_CONTEXT = 32


@dataclass(frozen=True, kw_only=True)
class Model:
    """Plain data, since it travels to the child."""

    definition: Definition
    weights: Repository | None
    """None for random ones."""
    prompts: list[list[int]]
    tokenizer: str | None
    """With real weights: as the tokenizers library saves it."""
    summary: str

    def limits(self) -> dict[str, int]:
        """The longest prompt takes several steps."""
        longest = max(map(len, self.prompts)) + DECODES
        return {
            "max_model_len": min(1 << longest.bit_length(), self.definition.max_positions),
            "max_num_seqs": 16,
            "max_num_batched_tokens": 256,
        }

    def source(self, config: WorkerConfig) -> ModelSource:
        if self.weights is None:
            checkpoint = RandomCheckpoint(config.model.stored_dtype)
            return source_with(checkpoint, self.definition, config)
        return model_source(self.definition, self.weights, config.max_model_len, config=config)


def prepare(name: str, real_weights: bool, folder: Path) -> Model:
    """Downloads what is needed. `folder` is for files that must last as long as the result."""
    try:
        return _prepare(name, real_weights, folder)
    except EngineError as error:
        message = str(error)
        for advice in _OTHER_ADVICE.items():
            message = message.replace(*advice)
        raise UsageError(f"--model: {message}") from error


def _prepare(name: str, real_weights: bool, folder: Path) -> Model:
    reader = model_reader(name, real_weights)
    whole, _ = reader.definition()
    if Feature.POOLING in whole.spec.requires:
        raise UsageError(
            f"--model: {name} gives embeddings or scores, and the kit compares logprobs. Name a "
            "model that generates text. Pooling is checked by feature.pooling, without --model."
        )
    if whole.max_positions < _SHORTEST_CONTEXT:
        raise UsageError(
            f"--model: {name} has {whole.max_positions} positions, and the kit's prompts need "
            f"{_SHORTEST_CONTEXT}. Name another model."
        )
    spec, lengths = whole.spec, prompt_lengths(whole)
    prompts = f"{len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens"
    if not real_weights:
        definition, kept = with_fewer_layers(whole, folder)
        return Model(
            definition=definition,
            weights=None,
            prompts=random_ids(lengths, spec.vocab_size),
            tokenizer=None,
            summary=f"{spec.architecture}, random {spec.stored_dtype} weights, {kept}, {prompts}",
        )
    tokenizer = reader.tokenizer()
    _check_weights(whole, reader.repository)
    return Model(
        definition=whole,
        weights=reader.repository,
        prompts=real_text(lengths, lambda text: tokenizer.encode(text, add_special_tokens=True)),
        tokenizer=tokenizer.backend.to_str(),
        summary=f"{spec.architecture}, real weights, all layers, {prompts}",
    )


def _check_weights(definition: Definition, repository: Repository) -> None:
    """A file that is missing or does not fit must not pass for a fault of the plugin."""
    source = model_source(definition, repository, _SHORTEST_CONTEXT)
    if Feature.TORCH_MODULES not in definition.spec.requires:
        with redirect_stderr(io.StringIO()):  # Its progress bar would show no work.
            source.build(_NoOps())


class _NoOps:
    def __getattr__(self, op: str) -> Any:
        return lambda weight: weight
