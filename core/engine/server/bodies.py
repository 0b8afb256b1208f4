"""The bodies of requests. A null counts as absent, and a field nobody knows is passed over."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, SkipValidation, StrictInt, model_validator

from engine._errors import RequestError
from engine._params import SamplingParams
from engine._structured import StructuredOutputsParams, structure_from
from engine.text.chat import Chat, render_chat, render_chat_with_images
from engine.text.schemas import enforceable
from engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from engine.runtime.intake import Intake

_Item = TypeVar("_Item")
# Else a long list of wrong items would make an error for each.
_List = Annotated[list[_Item], Field(fail_fast=True)]

_MAX_TOOLS = 512
# Half of the queue's default limit, so that no one request fills it.
_MAX_CHOICES = 2048
# Fields of vLLM's and OpenAI's that change the result: to pass over one would be a wrong answer.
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


class _Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        cls._refuse_unimplemented(fields)
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        pass


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(_Fields):
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _Sampled(_Fields):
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
    stop: str | _List[str] | None = None
    stop_token_ids: _List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    allowed_token_ids: _List[int] | None = None
    bad_words: _List[str] | None = None
    truncate_prompt_tokens: int | None = None


class Body(_Sampled):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, max_length=1024)
    # 1.0 took any value, so it is checked only where it has an effect.
    priority: SkipValidation[int] = 0
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: _List[str] | None = None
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
        # A wrong n gets its own message, and not a full queue's.
        return SamplingParams(n=1 if self.n is None else self.n).n

    def sampling_keywords(self) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.")
        keywords = {name: getattr(self, name) for name in _Sampled.model_fields}
        keywords["allowed_token_ids"] = self.allowed_token_ids or None  # As 1.0 read an empty one.
        return {**keywords, "structured_outputs": self._structure()}

    def _structure(self) -> StructuredOutputsParams | None:
        older = {
            kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")
        }
        asked = [{kind: value} for kind, value in older.items() if value is not None]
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
        structure = structure_from(asked[0]) if asked else None
        match self.response_format:
            case ResponseFormat(type="json_schema", json_schema=JsonSchema(strict=True) as given):
                enforceable(given.definition, strict=True)
        return structure


class CompletionBody(Body):
    prompt: str | _List[StrictInt] | _List[str] | _List[_List[StrictInt]] = Field(
        union_mode="left_to_right"
    )
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def choice_count(self) -> int:
        prompts, n = len(self.prompts()), super().choice_count()
        if prompts * n > _MAX_CHOICES:
            raise RequestError(
                f"{prompts} prompts with n={n} are more than the limit of "
                f"{_MAX_CHOICES} completions a request. Split them over several requests."
            )
        return prompts * n


class Function(_Fields):
    name: str = Field(pattern=r"^[\w.:/ -]+$", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Fields):
    type: Literal["function"] = "function"
    function: Function


class _Templated(_Fields):
    """What a chat template is given beside the messages."""

    tools: _List[Tool] = Field([], max_length=_MAX_TOOLS)
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def _refuse_unimplemented(cls, fields: dict[str, Any]) -> None:
        super()._refuse_unimplemented(fields)
        if fields.get("documents"):
            raise RequestError("documents is not implemented. Put their text in a message.")
        if fields.get("chat_template"):
            raise RequestError("A request cannot bring a chat_template. Use --chat-template.")

    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    def render(self, tokenizer: Tokenizer, messages: list[dict[str, Any]]) -> str:
        return render_chat(tokenizer, messages, **self._template_options())

    def render_with_images(self, intake: "Intake", messages: list[dict[str, Any]]) -> Chat:
        options, placeholder = self._template_options(), intake.images.placeholder
        chat = render_chat_with_images(intake.tokenizer, messages, placeholder, **options)
        if chat.images and (self.mm_processor_kwargs or self.media_io_kwargs):
            raise RequestError(
                "mm_processor_kwargs and media_io_kwargs are not implemented for one request. "
                "Leave them out, and start the server with --mm-processor-kwargs."
            )
        return chat

    def _template_options(self) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if effort := self.reasoning_effort:
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools],
            "chat_template_kwargs": implied | self.chat_template_kwargs,
        }


class ChatBody(Body, _Templated):
    messages: _List[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False


class TokenizeBody(_Templated):
    model: str | None = None
    prompt: str | None = None
    messages: _List[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(_Fields):
    model: str | None = None
    tokens: _List[StrictInt]
