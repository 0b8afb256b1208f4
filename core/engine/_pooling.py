"""The parameters and results of `LLM.embed`, `classify` and `score`, shaped like vLLM's."""

from dataclasses import dataclass
from typing import Generic, TypeVar


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    """Truncates an embedding to this many values, before it is normalized."""
    use_activation: bool | None = None
    """Whether to normalize embeddings and turn logits into probabilities. None is the default."""
    truncate_prompt_tokens: int | None = None
    """The most tokens of an input, or -1 for as many as fit. With None a longer one is refused."""
    prompt_name: str | None = None
    """The name of a sentence-transformers prompt, to put before each text or query."""
    instruction: str | None = None
    """The text of such a prompt, in place of `prompt_name`."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


Output = TypeVar("Output")


@dataclass(kw_only=True)
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
