"""Results, shaped like vLLM's."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort"]
"""`abort` comes only from `AsyncLLM.abort`."""


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before penalties, temperature and filters."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None


Logprobs = dict[int, Logprob]
"""By token id: the token that was chosen, and then the likeliest ones."""


@dataclass(kw_only=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    """Known if logprobs were asked for."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The user's stop token or stop string that ended it, if one did."""

    def finished(self) -> bool:
        """A method here and a property of `RequestOutput`, as in vLLM."""
        return self.finish_reason is not None


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    """An entry for each prompt token. The first is None."""
    num_cached_tokens: int = 0
    """Prompt tokens that the prefix cache supplied."""

    @property
    def finished(self) -> bool:
        return all(output.finished() for output in self.outputs)
