"""`engine generate --input`."""

import json

import pytest

from engine import SamplingParams
from engine.cli import main
from engine.cli.batch import BatchRun

LINES = [
    '{"id": "a", "prompt": "Café\u2028"}',
    "",
    '{"prompt": "unclosed',
    '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logprobs": 1, "n": 2}',
    '{"prompt": "x", "max_token": 3}',
    json.dumps({"prompt": "x" * 600}),
    '"just text"',
]


@pytest.fixture
def run(tiny_model, tmp_path):
    def run(content, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / output)]
        flags = ["--platform", "cpu", "--temperature", "0", "--max-tokens", "5"]
        return main(["generate", tiny_model, *files, *flags])

    return run


def results(folder):
    return {r["line"]: r for r in map(json.loads, (folder / "out.jsonl").read_text().splitlines())}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_bad_lines_are_reported_and_the_rest_run(
    run, tiny_llm, tmp_path, capsys, encoding, newline
):
    assert run(newline.join(LINES).encode(encoding)) == 1
    found, reported = results(tmp_path), capsys.readouterr().err
    assert {line: "error" in r for line, r in found.items()} == {
        1: False, 3: True, 4: False, 5: True, 6: True, 7: False
    }  # fmt: skip
    assert "line 3: It is not JSON" in reported and "line 5: The key 'max_token'" in reported
    expected = tiny_llm.generate("Café\u2028", SamplingParams(temperature=0, max_tokens=5))[0]
    assert (found[1]["id"], found[1]["text"]) == ("a", expected.outputs[0].text)
    assert len(found[4]["outputs"][1]["logprobs"]) == 2


def test_a_byte_of_another_encoding_spoils_only_its_line(run, tmp_path):
    assert run('"Café"\n"Cafe"\n'.encode("cp1252")) == 1
    assert "UTF-8" in results(tmp_path)[1]["error"] and "text" in results(tmp_path)[2]


def test_an_interrupt_keeps_what_was_done(run, tmp_path, monkeypatch):
    write_next, calls = BatchRun._write_next, iter([False, True])

    def interrupted(self):
        if next(calls, False):
            raise KeyboardInterrupt
        write_next(self)

    monkeypatch.setattr(BatchRun, "_write_next", interrupted)
    assert run(b'{"prompt": "a", "max_tokens": 1}\n{"prompt": "b", "max_tokens": 500}') == 130
    assert len(results(tmp_path)[1]["outputs"][0]["token_ids"]) == 1


def test_the_input_is_never_overwritten(run, tmp_path):
    assert run(b'"Hi"', output="in.jsonl") == 1
    assert (tmp_path / "in.jsonl").read_bytes() == b'"Hi"'
