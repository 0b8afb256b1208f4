"""The request bodies of completions and chat completions."""

from typing import Any, Literal

from pydantic import Field, SkipValidation, field_validator

from engine._errors import RequestError
from engine._params import SamplingParams
from engine._structured import StructuredOutputsParams, parse_structured_outputs
from engine.server.api.fields import (
    MAX_CHOICES,
    FailFastList,
    Prompts,
    RequestModel,
    StrictFlag,
    TemplateFields,
    Tool,
)
from engine.text.schemas import enforceable

# Fields of vLLM's and OpenAI's that change the result: to ignore one would give a wrong answer.
_NOT_IMPLEMENTED = (
    "audio",
    "ec_transfer_params",
    "function_call",
    "functions",
    "guided_whitespace_pattern",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "prompt_embeds",
    "repetition_detection",
    "return_prompt_text",
    "return_tokens_as_token_ids",
    "structural_tag",
    "suffix",
    "thinking_token_budget",
    "use_beam_search",
    "vllm_xargs",
    "watermarking",
    "web_search_options",
)


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(RequestModel):
    definition: dict[str, Any] = Field(alias="schema")
    strict: StrictFlag = False


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _SamplingFields(RequestModel):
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
    logit_bias: dict[str, Any] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    allowed_token_ids: FailFastList[int] | None = None
    bad_words: FailFastList[str] | None = None
    truncate_prompt_tokens: int | None = None

    @field_validator("allowed_token_ids", "bad_words", "truncate_prompt_tokens", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        """Release 1.0 lacked these fields, and accepted any empty value or `false` for them."""
        return value if value or type(value) is int else None


class GenerationBody(_SamplingFields):
    """The fields that both routes have."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, max_length=1024)
    # Release 1.0 ignored it, so it is validated only under --scheduling-policy priority.
    priority: SkipValidation[int] = 0
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        super()._refuse_unimplemented(fields)
        for name in (*_NOT_IMPLEMENTED, "echo", "tools"):
            if name not in cls.model_fields and (fields.get(name) or type(fields.get(name)) is int):
                raise RequestError(f"{name} is not implemented on this route. Leave it out.")
        if fields.get("best_of") not in (None, fields.get("n") or 1):
            raise RequestError("best_of is not implemented. Use n, and choose by logprobs.")
        if fields.get("truncate_prompt_tokens") and fields.get("truncation_side") == "right":
            raise RequestError("truncation_side right is not implemented. Leave it out.")
        shows_special_tokens = fields.get("skip_special_tokens") is False
        if shows_special_tokens and fields.get("spaces_between_special_tokens") is False:
            raise RequestError(
                "spaces_between_special_tokens set to false is not implemented. Leave it out."
            )

    def choice_count(self) -> int:
        # Validated here, so that a bad n gets a 400 and not a 429.
        return SamplingParams(n=1 if self.n is None else self.n).n

    def sampling_keywords(self) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.")
        keywords = {name: getattr(self, name) for name in _SamplingFields.model_fields}
        return {**keywords, "structured_outputs": self._structure()}

    def _structure(self) -> StructuredOutputsParams | None:
        legacy = {
            kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")
        }
        asked = [{kind: value} for kind, value in legacy.items() if value is not None]
        if self.structured_outputs and any(v is not None for v in self.structured_outputs.values()):
            asked.append(self.structured_outputs)
        match self.response_format:
            case ResponseFormat(type="json_object"):
                asked.append({"json_object": True})
            case ResponseFormat(type="json_schema", json_schema=JsonSchema(definition=schema)):
                asked.append({"json": schema})
            case ResponseFormat(type="json_schema"):
                raise RequestError("response_format of type json_schema needs json_schema.schema.")
        if len(asked) > 1:
            raise RequestError("Give only one of response_format, structured_outputs and guided_*.")
        structure = parse_structured_outputs(asked[0]) if asked else None
        match self.response_format:
            case ResponseFormat(type="json_schema", json_schema=JsonSchema(strict=True) as given):
                enforceable(given.definition, strict=True)
        return structure


class CompletionBody(GenerationBody):
    prompt: Prompts = Field(union_mode="left_to_right")
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def choice_count(self) -> int:
        prompts, n = len(self.prompts()), super().choice_count()
        if prompts * n > MAX_CHOICES:
            raise RequestError(
                f"{prompts} prompts with n={n} are more than the limit of "
                f"{MAX_CHOICES} completions a request. Split them over several requests."
            )
        return prompts * n


class ChatBody(GenerationBody, TemplateFields):
    messages: FailFastList[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False
