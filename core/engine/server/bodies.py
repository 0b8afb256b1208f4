"""The bodies of requests. A null counts as absent, and a field nobody knows is passed over."""

from typing import Any

from pydantic import BaseModel, StrictInt, model_validator

from engine._errors import RequestError

# These change the result, so passing over them would be a wrong answer.
_NOT_IMPLEMENTED = (
    "allowed_token_ids",
    "bad_words",
    "chat_template",
    "chat_template_kwargs",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "prompt_logprobs",
    "response_format",
    "structured_outputs",
    "suffix",
    "tools",
    "truncate_prompt_tokens",
    "use_beam_search",
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Sampled(BaseModel):
    """The fields that `SamplingParams` has under the same names."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class Body(_Sampled):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in _NOT_IMPLEMENTED:
            if fields.get(name):
                raise RequestError(f"{name} is not implemented. Leave it out.")
        return {name: value for name, value in fields.items() if value is not None}

    def sampling_keywords(self) -> dict[str, Any]:
        return self.model_dump(include=set(_Sampled.model_fields))


class CompletionBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
