"""The values of --tool-call-parser and --reasoning-parser, and what `auto` means for a model."""

import logging
from typing import TYPE_CHECKING

from engine._errors import ConfigError, RequestError
from engine.text import probing
from engine.text.calls.formats import FORMATS, JsonCalls
from engine.text.calls.json_parser import JsonCallParser
from engine.text.calls.named_parser import NamedCallParser
from engine.text.calls.parameters import Parameters
from engine.text.reasoning import REASONING_FORMATS

if TYPE_CHECKING:
    from engine.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# `mistral` stands for both of that family's formats.
TOOL_CALL_PARSERS = ("auto", *sorted(FORMATS.keys() - {"mistral_v11"}))
REASONING_PARSERS = ("auto", *sorted(REASONING_FORMATS))
_HARMONY = ("openai", "openai_gptoss")


def choose_parsers(
    tokenizer: "Tokenizer | None", tool_call_parser: str | None, reasoning_parser: str | None
) -> tuple[str | None, str | None]:
    """From the flags' values to keys of `FORMATS` and `REASONING_FORMATS`."""
    calls, reasoning = given = tool_call_parser, reasoning_parser
    if tokenizer is None:
        if "auto" in given:
            raise ConfigError("The parser `auto` needs a tokenizer. Drop --skip-tokenizer-init.")
        return given
    unnamed = {calls, reasoning} <= {None, "auto"}
    # gpt-oss's output cannot be read without its parsers, so it gets them with no flag.
    if {calls, reasoning} & {*_HARMONY} or (unnamed and _is_harmony(tokenizer)):
        if others := {calls, reasoning} - {None, "auto", *_HARMONY}:
            raise ConfigError(
                f"gpt-oss's parsers work only as a pair, and not with {others.pop()}. "
                "Leave out one of --tool-call-parser and --reasoning-parser."
            )
        calls, reasoning = _HARMONY
    if calls == "auto":
        calls = _calls_format(tokenizer)
    if reasoning == "auto":
        reasoning = _reasoning_format(tokenizer)
    for flag, asked, chosen in zip(
        ("tool-call", "reasoning"), given, (calls, reasoning), strict=True
    ):
        if chosen != asked:
            name = str(chosen).removesuffix("_v11")
            logger.info("Using --%s-parser %s, which fits the model.", flag, name)
    if tool_call_parser == "mistral" and tokenizer.has_token("[ARGS]"):
        calls = "mistral_v11"
    return calls, reasoning


def _is_harmony(tokenizer: "Tokenizer") -> bool:
    # The vocabulary comes first, since reading the template imports transformers.
    return tokenizer.has_token("<|channel|>") and "<|channel|>analysis" in _source(tokenizer)


def _source(tokenizer: "Tokenizer") -> str:
    return str(tokenizer.pretrained.chat_template or "")


def _calls_format(tokenizer: "Tokenizer") -> str:
    """The first format whose parser reads a call as the template writes it."""
    from engine.text.chat import render_chat

    fix = "Name its format with --tool-call-parser, or give a --chat-template that has tools."
    messages, tools = probing.sample(probing.ARGUMENTS), [probing.TOOL]
    try:
        prompt = render_chat(tokenizer, messages[:1], tools=tools)
        text = render_chat(tokenizer, messages, tools=tools)
    except RequestError as error:
        raise ConfigError(f"Cannot tell how this model calls tools. {error} {fix}") from error
    turn = text.removeprefix(prompt).rpartition(probing.QUESTION)[2]
    if (name := next((name for name in FORMATS if _reads(name, turn)), None)) is None:
        problem = (
            "writes them in no known format" if probing.VALUE in turn else "does not show them"
        )
        raise ConfigError(f"Cannot tell how this model calls tools: its template {problem}. {fix}")
    if probing.DESCRIPTION not in prompt:
        logger.warning(
            "The chat template does not show the model a request's tools. "
            "Give a --chat-template that does, or describe them in a system message."
        )
    return name


def _reads(name: str, turn: str) -> bool:
    form = FORMATS[name]
    parser: JsonCallParser | NamedCallParser
    if isinstance(form, JsonCalls):
        parser = JsonCallParser(form, [probing.NAME])
    elif form.opener.strip() in turn:
        parser = NamedCallParser(form, {probing.NAME: Parameters({})})
    else:
        return False
    _, calls = parser.push(turn, last=True)
    return ["".join(c.arguments.split()) for c in calls] == ["".join(probing.ARGUMENTS.split())]


def _reasoning_format(tokenizer: "Tokenizer") -> str:
    source = _source(tokenizer)
    for name, form in REASONING_FORMATS.items():
        if form.opener.strip() in source or form.closer in source:
            return name
    raise ConfigError(
        "Cannot tell how this model reasons: its chat template has no known tag for that. "
        "Name its format with --reasoning-parser, or leave the flag out if it does not reason."
    )
