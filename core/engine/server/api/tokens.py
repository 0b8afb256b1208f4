"""`/tokenize` and `/detokenize`, in vLLM's shapes, and `/v1/messages/count_tokens`."""

from typing import Any, cast

from pydantic import StrictInt

from engine._errors import RequestError
from engine.server.api.fields import FailFastList, RequestModel, TemplateFields
from engine.server.api.messages.body import CountTokensBody
from engine.server.service import Service
from engine.server.transport.responding import Json
from engine.text.chat import Chat

# Clients count texts that do not fit the context, so the limit is well above it.
_CHARACTERS_PER_TOKEN, _MIN_LENGTH_LIMIT = 16, 1_000_000


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: FailFastList[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(RequestModel):
    model: str | None = None
    tokens: FailFastList[StrictInt]


def tokenize(service: Service, body: TokenizeBody) -> Json:
    service.check_model(body.model)
    tokenizer, text = service.intake.tokenizer, _expanded(service, _prompt(service, body))
    # A chat template writes the special tokens itself.
    add = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = tokenizer.encode(text, add)
    names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": service.intake.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    service.check_model(body.model)
    _check_length(service, len(body.tokens), "tokens")
    tokenizer = service.intake.tokenizer
    known = tokenizer.backend.get_vocab_size()
    for token_id in body.tokens:
        if not 0 <= token_id < known:
            raise RequestError(f"tokens has {token_id}. Use integers from 0 to {known - 1}.")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}


def count(service: Service, body: CountTokensBody) -> Json:
    service.check_model(body.model)
    tokenizer = service.intake.tokenizer
    chat = body.as_chat(tokenizer)
    text = _expanded(service, chat.render_with_images(service.intake, chat.messages))
    return {"input_tokens": len(tokenizer.encode(text, chat.add_special_tokens))}


def _prompt(service: Service, body: TokenizeBody) -> Chat:
    if body.prompt is not None and body.messages is None:
        return Chat(body.prompt, [])
    if body.prompt is not None or body.messages is None:
        raise RequestError("Send either prompt or messages.")
    return body.render_with_images(service.intake, body.messages)


def _expanded(service: Service, prompt: Chat) -> str:
    """The text with each image's placeholder tokens. The vision tower does not run."""
    _check_length(service, len(prompt.text), "characters")
    return cast(str, service.intake.images.expand(*prompt).prompt) if prompt.images else prompt.text


def _check_length(service: Service, length: int, unit: str) -> None:
    limit = max(_MIN_LENGTH_LIMIT, _CHARACTERS_PER_TOKEN * service.intake.max_model_len)
    if length > limit:
        raise RequestError(
            f"{length:,} {unit} are over the limit of {limit:,}. Send them in parts."
        )
