"""Talk with a model in the terminal. /help lists the commands, and Ctrl-D ends it."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from engine._errors import ConfigError, EngineDeadError
from engine._params import SamplingParams
from engine.cli.chat_targets import ChatTarget, LocalModel, Piece, RunningServer
from engine.cli.client import Client
from engine.cli.conversation import Conversation
from engine.cli.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_settings,
    sampling_keywords,
)
from engine.contract import EngineError
from engine.runtime.start import start_engine

_HELP = """\
/clear     forget the conversation, but for the system prompt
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
                _tell(f"engine: error: {error}")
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
    engine = start_engine(engine_settings(arguments))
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
    pieces: list[Piece] = []
    start = first = time.monotonic()
    try:
        with closing(target.answer(conversation.messages(question, dropped))) as answer:
            for piece in answer:
                if not pieces and dropped:
                    turns = f"{dropped} of {len(conversation.turns)} earlier turns"
                    _tell(f"engine: the context is full, so the model no longer sees {turns}.")
                if not pieces or not pieces[-1].tokens:
                    first = time.monotonic()
                pieces.append(piece)
                print(piece.reasoning, end="", file=sys.stderr, flush=True)
                print(piece.text, end="", flush=True)
    except KeyboardInterrupt:  # Ends the answer, not the conversation.
        pass
    finally:
        if pieces:
            print(flush=True)
    if pieces:
        answered = (question, "".join(piece.text for piece in pieces))
        conversation.turns = [*conversation.turns[dropped:], answered]
        if interactive:
            _tell(_summary(pieces[-1], first - start, time.monotonic() - first))


def _summary(last: Piece, to_first_token: float, after_it: float) -> str:
    parts = [f"{last.tokens} tokens" if last.tokens != 1 else "1 token"]
    if last.tokens > 1:
        parts.append(f"{(last.tokens - 1) / after_it:.1f} tokens/s")
    parts.append(f"{to_first_token:.2f} s to the first")
    if last.finish_reason == "length":
        parts.append("cut off by --max-tokens or the context's end")
    return f"[{', '.join(parts)}]"


def _piped_questions() -> Iterator[str]:
    """Each line is one, even if it looks like a command."""
    return filter(None, map(str.strip, sys.stdin))


def _typed_questions(conversation: Conversation) -> Iterator[str]:
    for text in _typed_lines():
        if not re.fullmatch(r"/[a-z?]+", text):  # A question may well begin with a path.
            yield text
        elif text == "/exit":
            return
        elif text == "/clear":
            conversation.turns.clear()
            _tell("The conversation is forgotten.")
        else:
            _tell(_HELP if text == "/help" else f"{text} is no command. /help lists them.")


def _typed_lines() -> Iterator[str]:
    """A paste stays one text, since the terminal marks where it begins and ends."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(always_prefer_tty=True)  # Also when the answers go to a file.
    session = PromptSession[str]("> ", key_bindings=keys, output=output)
    _tell("Type a message, or /help.")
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


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
