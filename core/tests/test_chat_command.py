"""`engine chat`, with a model of its own and with a running server."""

import io
import os
import pty
import select
import subprocess
import sys

import pytest

from engine.cli import main
from engine.cli.chat_history import Conversation
from engine.cli.chat_targets import LocalModel

from support.in_process import serving
from support.servers import wait_until

GREEDY = ["--temperature", "0", "--max-tokens", "9"]
KEY = "sesame"


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, "acme/tiny", KEY) as server:
        yield server


@pytest.fixture
def prompts(server, monkeypatch):
    """Those that reach the server's engine."""
    seen, submit = [], server.engine.loop.submit

    def spy(requests, listener):
        seen.extend(request.output.prompt for request in requests)
        submit(requests, listener)

    monkeypatch.setattr(server.engine.loop, "submit", spy)
    return seen


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return main(["chat", *GREEDY, *flags]), *capsys.readouterr()

    return chat


def test_a_long_conversation_goes_on_alike_with_and_without_a_server(
    tiny_model, server, chat, prompts, monkeypatch
):
    lines = [f"{number} {'x' * 80}" for number in range(6)] + ["y" * 600, "/help"]
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    local = chat(lines, tiny_model, "--platform", "cpu", "--system-prompt", "Be brief.")
    remote = chat(lines, "--url", f"{server.url}/v1/", "--system-prompt", "Be brief.")
    assert local[:2] == remote[:2]
    for status, _, err in (local, remote):
        assert status == 1 and err.count("maximum context length is 512") == 1
        assert err.count("the context is full") == 1 and "tokens/s" not in err
    assert len(prompts) == 7
    assert all(prompt.startswith("<s>[system]Be brief.[user]") for prompt in prompts)
    # The line that was too long has cost no history, and a piped line is never a command.
    assert "[user]0" not in prompts[-1] and "[user]5" in prompts[-1]
    assert prompts[-1].endswith("[user]/help[assistant]")


@pytest.mark.parametrize(
    ("turns", "question", "max_tokens", "dropped"),
    [
        # A turn takes 17 tokens more than its text, and the question 18. The context is 512.
        ([80] * 3, 75, None, 0),
        ([80] * 3, 76, None, 2),
        ([80] * 3, 76, 9, 0),
        ([80, 80, 250], 10, None, 2),
        ([80, 80, 350], 10, None, 3),
        ([80] * 3, 5000, None, 3),
    ],
)
def test_turns_go_until_half_is_free_but_the_latest_only_if_it_must(
    server, turns, question, max_tokens, dropped
):
    conversation, target = Conversation(None), LocalModel(server.engine, {})
    conversation.turns = [("x" * length, "") for length in turns]
    assert conversation.turns_to_drop("x" * question, target, max_tokens) == dropped


def test_max_tokens_past_the_context_is_lowered_for_a_server(server, chat):
    status, out, _ = chat(["x" * 490], "--url", server.url, "--api-key", KEY, "--max-tokens", "99")
    assert status == 0 and out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--url", "URL", "--api-key", "wrong"], "401: The API key is missing or wrong"),
        (["--url", "URL", "--api-key", "a\nb"], "characters that no header can hold"),
        (["other", "--url", "URL", "--api-key", KEY], "no model 'other'. Use acme/tiny."),
        (["--url", "URL", "--dtype", "half"], "--dtype has no effect on a running server"),
        (["--url", "localhost:8000"], "is not a URL"),
        (["--url", "http://127.0.0.1:port"], "is not a URL"),
        (["model", "--api-key", KEY], "--api-key goes with --url"),
    ],
)
def test_a_wrong_flag_is_one_line_before_any_question(server, chat, flags, message):
    status, out, err = chat([], *(flag.replace("URL", server.url) for flag in flags))
    assert (status, out) == (1, "") and message in err.splitlines()[-1]


def test_in_a_terminal_a_paste_is_one_turn_and_commands_stay_here(server, prompts):
    ours, theirs = pty.openpty()
    shown = bytearray()
    command = [sys.executable, "-m", "engine", "chat", "--url", server.url, *GREEDY]
    environment = {**os.environ, "TERM": "xterm", "VLLM_API_KEY": KEY, "PROMPT_TOOLKIT_NO_CPR": "1"}

    def is_prompting():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return b"\x1b[?2004h" in shown.partition(b"\x1b[?2004l")[2]  # Bracketed paste: off, on.

    def enter(keys):
        shown.clear()
        os.write(ours, keys)
        wait_until(is_prompting, 60)
        return shown.decode(errors="replace")

    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as p:
        try:
            shown += b"\x1b[?2004l"
            wait_until(is_prompting, 60)
            assert "tokens/s" in enter(b"\x1b[200~one\r\n\r/exit\rtwo\x1b[201~\r")
            assert "/clear" in enter(b"/help\r")
            assert "/nope is not a command" in enter(b"/nope\r")
            enter(b"never mind\x03")
            enter(b"/etc/hosts\x1b\ris what?\r")
            assert "cleared" in enter(b"/clear\r")
            enter(b"Hi\r")
            os.write(ours, b"/exit\r")
            assert p.wait(60) == 0
        finally:
            p.kill()
            os.close(ours)
            os.close(theirs)
    first, second, third = prompts
    assert first == "<s>[user]one\n\n/exit\ntwo[assistant]"
    assert second.startswith(first) and second.endswith("[user]/etc/hosts\nis what?[assistant]")
    assert third == "<s>[user]Hi[assistant]"
