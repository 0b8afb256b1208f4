"""A conversation as a prompt. transformers renders the template, in Jinja's sandbox."""

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from engine._errors import ConfigError, RequestError
from engine.text.history import HistoryStyle
from engine.text.images import Placeholder, as_parts, has_marks, image_of, is_image, with_marks
from engine.text.probing import TemplateProbe
from engine.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_MAX_MESSAGES = 8192
_STYLED_KEYS = {"tool_calls", "tool_call_id", "reasoning"}
# What any other role says comes from outside the application, and must not forge a turn.
_TRUSTED_ROLES = ("system", "developer", "assistant")


def read_chat_template(given: str) -> str:
    """A file's text, or `given` itself. Raises `OSError` or `ValueError`."""
    if os.path.isfile(given):
        given = Path(given).read_text(encoding="utf-8-sig")
    if "{{" not in given and "{%" not in given:
        raise ValueError("it is neither a Jinja template nor a file that holds one")
    return given


def use_chat_template(tokenizer: Tokenizer, given: str) -> None:
    """Replace the model's template with a file's, or with `given` itself."""
    from jinja2 import TemplateSyntaxError

    try:
        tokenizer.pretrained.chat_template = read_chat_template(given)
        render_chat(tokenizer, [{"role": "user", "content": ""}])
    except RequestError as error:
        # A valid template may refuse that one message.
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise ConfigError(f"--chat-template, line {cause.lineno}: {cause} Fix it.") from error
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--chat-template: {error}. Name a UTF-8 file with a template."
        ) from error


class Chat(NamedTuple):
    text: str
    images: list[object]
    """The text has a placeholder for each."""


def render_chat_with_images(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    placeholder: Callable[[], Placeholder],
    **options: Any,
) -> Chat:
    """`placeholder` may refuse images, and is asked only if there are any.

    The options are those of `render_chat`.
    """
    contents = [item.get("content") if isinstance(item, Mapping) else None for item in messages]
    found = [part for x in contents if isinstance(x, list) for part in x if is_image(part)]
    if not found:
        return Chat(render_chat(tokenizer, messages, **options), [])
    own = placeholder()
    marked = [
        {**message, "content": with_marks(x, _joined)} if isinstance(x, list) else message
        for message, x in zip(messages, contents, strict=True)
    ]
    text = render_chat(tokenizer, marked, placeholder=own, **options)
    return Chat(text, list(map(image_of, found)))


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    placeholder: Placeholder | None = None,
) -> str:
    """The text holds its own special tokens: encode it without adding any."""
    pretrained = tokenizer.pretrained
    variables = {**tokenizer.chat_template_kwargs, **(chat_template_kwargs or {})}
    if not (source := str(chat_template or pretrained.chat_template or "")):
        raise RequestError(
            "This model has no chat template. Use a plain completion, or give --chat-template."
        )
    _check_count(len(messages))
    if add_generation_prompt and continue_final_message:
        raise RequestError("continue_final_message needs add_generation_prompt set to false.")
    if reserved := variables.keys() & inspect.signature(pretrained.apply_chat_template).parameters:
        raise RequestError(f"chat_template_kwargs may not set {min(reserved)}. Leave it out.")
    conversation = [_for_template(source, message) for message in messages]
    tokenizer.check_length(sum(len(message["content"]) for message in conversation))
    for message in conversation:
        if message["role"] not in _TRUSTED_ROLES:
            message["content"] = tokenizer.escape(message["content"])
    if tools or any(message.keys() & _STYLED_KEYS for message in conversation):
        style = _history_style(tokenizer, chat_template, source)
        conversation, tools = style.messages(conversation), list(map(style.tool, tools or ()))
        _check_count(len(conversation))  # A template may need a message for each call.
    if "enable_thinking" in variables and "enable_thinking" not in source:
        # DeepSeek's and Kimi's name for it.
        variables.setdefault("thinking", variables["enable_thinking"])
    try:
        if placeholder:
            escaped = placeholder.escaped(tokenizer, [conversation, tools, variables])
            conversation, tools, variables = escaped
        if "image" in source:
            conversation = _with_parts(conversation, _needs_parts(tokenizer, chat_template, source))
        text = pretrained.apply_chat_template(
            conversation,
            tools=tools or None,
            chat_template=chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise RequestError(f"The chat template refused these messages: {error}") from error
    return tokenizer.with_escapes(placeholder.written(text) if placeholder else text)


def content_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = _joined(content)
    if not isinstance(content, str | None):
        raise RequestError("A message's content must be a string or a list of text parts.")
    return content or ""


def _check_count(count: int) -> None:
    if not 0 < count <= _MAX_MESSAGES:
        raise RequestError(f"There are {count} messages. Send from 1 to {_MAX_MESSAGES}.")


@lru_cache(maxsize=4)
def _history_style(tokenizer: Tokenizer, template: str | None, source: str) -> HistoryStyle:
    """`source` is here for the cache's key, since the tokenizer's template may be replaced."""
    return TemplateProbe(tokenizer, template).style()


def _with_parts(conversation: list[dict[str, Any]], always: bool) -> list[dict[str, Any]]:
    """Many templates drop or refuse an image that is not a user's, so those stay in the text."""
    return [
        {**message, "content": as_parts(text) or [{"type": "text", "text": ""}]}
        if isinstance(text := message["content"], str)
        and (always or (message["role"] == "user" and has_marks(text)))
        else message
        for message in conversation
    ]


@lru_cache(maxsize=4)
def _needs_parts(tokenizer: Tokenizer, template: str | None, source: str) -> bool:
    """Some templates for images, as SmolVLM's first, drop a content that is a plain string."""

    def shows(content: object) -> bool:
        messages = [{"role": "user", "content": content}]
        with suppress(Exception):  # A template is a program, and may raise anything.
            render = tokenizer.pretrained.apply_chat_template
            return "sample-0" in render(messages, chat_template=template, tokenize=False)
        return False

    return not shows("sample-0") and shows(as_parts("sample-0"))


def _for_template(source: str, message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise RequestError('Each message needs a role, as in {"role": "user", "content": "Hi"}.')
    if not re.fullmatch("[a-z][a-z0-9_-]{0,63}", role):
        raise RequestError(f"The role {role[:64]!r} is not one word in lower case, such as user.")
    if role == "developer" and role not in source:
        role = "system"
    # Templates test whether a key is there, and clients send back the nulls that they were given.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    if role == "assistant" and (
        reasoning := plain.get("reasoning", plain.get("reasoning_content"))
    ):
        plain["reasoning"] = plain["reasoning_content"] = reasoning  # Templates read either.
    return {**plain, "role": role, "content": content_of(message)}


def _joined(parts: list[object]) -> str:
    return "\n".join(map(_text_of, parts))


def _text_of(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise RequestError(
        'Content parts must be text, as in {"type": "text", "text": "Hi"}, or images in a request '
        "for an answer. Audio, video and files are not implemented."
    )
