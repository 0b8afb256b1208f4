import io
import socket
import subprocess
import sys

import pytest

from engine import SamplingParams
from engine.cli import main

GREEDY = ["--platform", "cpu", "--temperature", "0", "--max_tokens=9"]
PARAMS = SamplingParams(temperature=0, max_tokens=9)


def test_import_help_and_probes_load_no_torch_and_no_sdk():
    program = """
import contextlib, sys
import engine, engine.contract, engine.sdk
from engine import LLM, SamplingParams
from engine.cli import main
from engine.platforms.discovery import installed_plugins
from engine.platforms.host import this_host
for arguments in (["--help"], ["serve", "--help"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
for plugin in installed_plugins().values():
    plugin.load().probe(this_host())
print({"torch", "transformers", "openvino", "triton", "fastapi"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--max-model-len" in output
    assert output.endswith("\nset()\n")


def test_generate_prints_only_the_text(tiny_model, tiny_llm):
    command = [sys.executable, "-m", "engine", "generate", tiny_model, "--prompt", "Once", *GREEDY]
    expected = tiny_llm.generate("Once", PARAMS)[0].outputs[0].text
    assert subprocess.check_output(command).decode() == expected + "\n"


def test_chat_remembers_the_conversation(tiny_model, tiny_llm, monkeypatch, capsys):
    messages, expected = [], ""
    for question in ("Hi", "And then?"):
        messages.append({"role": "user", "content": question})
        answer = tiny_llm.chat(messages, PARAMS)[0].outputs[0].text
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\r\n\nAnd then?\n"))
    assert main(["chat", tiny_model, *GREEDY]) == 0
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "x" * 600], "maximum context length is 512"),
        (["--prompt", "x", "--top-p", "7"], "top_p must be"),
        (["--prompt", "x", "--platform", "tpu"], "No platform named 'tpu'"),
        (["--prompt", "x", "--kv-cache-memory-bytes", "2K"], "has 2,048 bytes, too few"),
    ],
)
def test_bad_input_is_one_line_on_stderr(tiny_model, capsys, arguments, message):
    assert main(["generate", tiny_model, "--platform", "cpu", *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "Traceback" not in err
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("command", [["generate", "--prompt", "x"], ["chat"], ["bench"]])
def test_an_adapter_that_no_request_could_name_is_refused(capsys, command):
    assert main([*command, "./base", "--enable-lora", "--lora-modules", "a=./adapter"]) == 1
    assert "Give the adapter as MODEL" in capsys.readouterr().err


def test_a_port_in_use_is_found_before_the_model_is(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./no/such/model", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use. Choose another --port" in capsys.readouterr().err
