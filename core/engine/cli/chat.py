"""Talk with a model in the terminal. /help lists the commands, and Ctrl-D ends it."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from engine._errors import ConfigError, EngineDeadError
from engine._params import SamplingParams
from engine.cli.chat_history import Conversation
from engine.cli.chat_targets import AnswerDelta, ChatTarget, LocalModel, RunningServer
from engine.cli.client import Client
from engine.cli.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_settings,
    refuse_lora_modules,
    sampling_keywords,
)
from engine.contract import EngineError
from engine.runtime.start import start_engine

_HELP = """\
/clear     clear the conversation, and keep the system prompt
/exit      leave, as Ctrl-D does
/help      show this
Alt-Enter  begin a new line in a message
Ctrl-C     stop an answer, or discard what is typed"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", help="the conversation's first message")
    parser.add_argument("--url", help="a running server, as http://127.0.0.1:8000")
    parser.add_argument("--api-key", help="its key (default: VLLM_API_KEY)")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        target = _target(arguments, stack)
        conversation, refused = Conversation(arguments.system_prompt), False
        interactive = sys.stdin.isatty()
        for question in _typed_questions(conversation) if interactive else _piped_questions():
            try:
                _ask(question, conversation, target, arguments.max_tokens, interactive)
            except EngineDeadError:
                raise
            except EngineError as error:
                _print_status(f"engine: error: {error}")
                refused = True
    return int(refused)


def _target(arguments: argparse.Namespace, stack: ExitStack) -> ChatTarget:
    sampling = sampling_keywords(arguments)
    SamplingParams(**sampling)  # Refuses a wrong value before the model is loaded.
    if arguments.url is not None:
        model = arguments.model or arguments.model_name
        return RunningServer(Client.from_flags(arguments.url, arguments), model, sampling)
    if arguments.api_key:
        raise ConfigError("--api-key goes with --url. Name the server, or drop the key.")
    refuse_lora_modules(settings := engine_settings(arguments))
    engine = start_engine(settings)
    stack.callback(engine.loop.close)
    engine.prepare_for_chat()  # While the user types.
    return LocalModel(engine, sampling)


def _ask(
    question: str,
    conversation: Conversation,
    target: ChatTarget,
    max_tokens: int | None,
    interactive: bool,
) -> None:
    """The history changes only if the question is answered, at least in part."""
    dropped = conversation.turns_to_drop(question, target, max_tokens)
    deltas: list[AnswerDelta] = []
    start = first = time.monotonic()
    try:
        with closing(target.answer(conversation.messages(question, dropped))) as answer:
            for delta in answer:
                if not deltas and dropped:
                    turns = f"{dropped} of {len(conversation.turns)} earlier turns"
                    _print_status(
                        f"engine: the context is full, so the model no longer sees {turns}."
                    )
                if not deltas or not deltas[-1].tokens:
                    first = time.monotonic()
                deltas.append(delta)
                print(delta.reasoning, end="", file=sys.stderr, flush=True)
                print(delta.text, end="", flush=True)
    except KeyboardInterrupt:  # Ends the answer, not the conversation.
        pass
    finally:
        if deltas:
            print(flush=True)
    if deltas:
        answered = (question, "".join(delta.text for delta in deltas))
        conversation.turns = [*conversation.turns[dropped:], answered]
        if interactive:
            _print_status(_summary(deltas[-1], first - start, time.monotonic() - first))


def _summary(last: AnswerDelta, first_token_seconds: float, decode_seconds: float) -> str:
    parts = [f"{last.tokens} tokens" if last.tokens != 1 else "1 token"]
    if last.tokens > 1:
        parts.append(f"{(last.tokens - 1) / decode_seconds:.1f} tokens/s")
    parts.append(f"{first_token_seconds:.2f} s to first token")
    if last.finish_reason == "length":
        parts.append("cut off by --max-tokens or the context's end")
    return f"[{', '.join(parts)}]"


def _piped_questions() -> Iterator[str]:
    """Each line is a question, even if it looks like a command."""
    return filter(None, map(str.strip, sys.stdin))


def _typed_questions(conversation: Conversation) -> Iterator[str]:
    for text in _typed_lines():
        if not re.fullmatch(r"/[a-z?]+", text):  # A question may well begin with a path.
            yield text
        elif text == "/exit":
            return
        elif text == "/clear":
            conversation.turns.clear()
            _print_status("The conversation is cleared.")
        else:
            _print_status(
                _HELP if text == "/help" else f"{text} is not a command. /help lists them."
            )


def _typed_lines() -> Iterator[str]:
    """With bracketed paste, a paste of several lines stays one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(always_prefer_tty=True)  # Also when the answers go to a file.
    session = PromptSession[str]("> ", key_bindings=keys, output=output)
    _print_status("Type a message, or /help.")
    with suppress(EOFError):
        while True:
            try:
                text = session.prompt().strip()
            except KeyboardInterrupt:
                if not session.default_buffer.text:
                    raise
            else:
                if text:
                    yield text


def _print_status(text: str) -> None:
    print(text, file=sys.stderr)
