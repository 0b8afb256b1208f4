"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

from engine._errors import RequestError
from engine.server.responding import Json
from engine.server.service import Service
from engine.text.chat import render_chat

# Clients count texts that do not fit the context, so the limit is well above it.
_CHARACTERS_A_TOKEN, _LEAST_LIMIT = 16, 1_000_000


class TokenizeBody(BaseModel):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: str | None = None


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: Annotated[list[StrictInt], Field(fail_fast=True)]


def tokenize(service: Service, body: TokenizeBody) -> Json:
    service.model_name(body.model)
    tokenizer, text = service.intake.tokenizer, _text(service, body)
    _check_length(service, len(text), "characters")
    # A chat template writes the special tokens itself.
    add = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = tokenizer.encode(text, add)
    names = tokenizer.pretrained.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": service.intake.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    service.model_name(body.model)
    _check_length(service, len(body.tokens), "tokens")
    tokenizer = service.intake.tokenizer
    known = len(tokenizer.pretrained)
    for token_id in body.tokens:
        if not 0 <= token_id < known:
            raise RequestError(f"tokens has {token_id}. Use integers from 0 to {known - 1}.")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}


def _text(service: Service, body: TokenizeBody) -> str:
    if body.chat_template:
        raise RequestError("A request cannot bring a chat_template. Start with --chat-template.")
    if body.prompt is not None and body.messages is None:
        return body.prompt
    if body.prompt is not None or body.messages is None:
        raise RequestError("Send either prompt or messages.")
    return render_chat(
        service.intake.tokenizer,
        body.messages,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
        tools=body.tools,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _check_length(service: Service, length: int, unit: str) -> None:
    limit = max(_LEAST_LIMIT, _CHARACTERS_A_TOKEN * service.intake.max_model_len)
    if length > limit:
        raise RequestError(
            f"{length:,} {unit} are over the limit of {limit:,}. Send them in parts."
        )
