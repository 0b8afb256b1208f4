"""A conversation as a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine._errors import RequestError
from engine.text.tokenizer import Tokenizer

Message = Mapping[str, Any]


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> str:
    """The text holds its own special tokens: encode it without adding any."""
    if not tokenizer.pretrained.chat_template:
        raise RequestError(
            "This model has no chat template. Use a plain completion, or a model tuned for chat."
        )
    if not messages:
        raise RequestError("messages is empty. Send at least one message.")
    conversation = [_with_plain_content(message) for message in messages]
    try:
        return str(
            tokenizer.pretrained.apply_chat_template(
                conversation,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise RequestError(f"The chat template refused these messages: {error}") from error


def _with_plain_content(message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('Each message needs a role, as in {"role": "user", "content": "Hi"}.')
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        raise RequestError("A message's content must be a string or a list of text parts.")
    return {**message, "content": content}


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise RequestError('Content parts must be text, as in {"type": "text", "text": "Hi"}.')
