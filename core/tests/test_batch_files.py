"""`engine generate --input`."""

import json
import os
import tracemalloc

import pytest

from engine import SamplingParams
from engine.cli import main
from engine.cli.batch import BatchRun
from engine.cli.batch_files import open_lines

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
    def run(content, *more, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / output)]
        flags = ["--platform", "cpu", "--temperature", "0", "--max-tokens", "5"]
        return main(["generate", tiny_model, *files, *flags, *more])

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


THREE = b'{"id": "a", "prompt": "one"}\n"two"\n"three"\n'
# As release 1.0 wrote them: a result, an error, and a result that the interrupt cut short.
EARLIER = (
    '{"line": 1, "id": "a", "prompt": "one", "text": "kept", "outputs": [{"index": 0, '
    '"text": "kept", "token_ids": [1], "logprobs": null, "cumulative_logprob": null, '
    '"finish_reason": "length", "stop_reason": null}]}\n'
    '{"line": 3, "error": "It is not JSON"}\n{"line": 2, "prompt": "tw'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_resume_runs_only_what_has_no_result(run, tmp_path, encoding):
    out = tmp_path / "out.jsonl"
    out.write_text(EARLIER, encoding)
    assert run(THREE, "--resume") == 0
    found, written = results(tmp_path), out.read_text()
    assert [found[1]["text"], found[2]["prompt"], found[3]["prompt"]] == ["kept", "two", "three"]
    assert written.count("\n") == 3
    assert run(THREE, "--resume") == 0
    assert run(THREE.replace(b'"two"', b'{"prompt": "two", "seed": 1}'), "--resume") == 1
    assert out.read_text() == written


@pytest.mark.parametrize(
    ("content", "earlier", "message"),
    [
        (THREE.replace(b"one", b"uno"), EARLIER, "result for line 1"),
        (THREE.replace(b'"a"', b'"b"'), EARLIER, "result for line 1"),
        (b"\n" + THREE, EARLIER, "result for line 1"),
        (THREE, "my notes", "Line 1 of"),
    ],
)
def test_resume_refuses_the_results_of_another_input(
    run, tmp_path, capsys, content, earlier, message
):
    (tmp_path / "out.jsonl").write_text(earlier)
    assert run(content, "--resume") == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_text() == earlier


def test_a_second_run_keeps_the_earlier_results(run, tmp_path, capsys):
    (tmp_path / "out.jsonl").write_text(EARLIER)
    (tmp_path / "out.jsonl.1.bak").write_text("older")
    assert run(b'"Hi"') == 0
    assert "out.jsonl.2.bak" in capsys.readouterr().err
    assert [path.read_text() for path in sorted(tmp_path.glob("*.bak"))] == ["older", EARLIER]
    assert list(results(tmp_path)) == [1]


def test_no_line_ends_the_run(run, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.cli.batch.render_chat_with_images", lambda *_: 1 / 0)
    assert run(b'{"messages": []}\n{"prompt": "a", "skip_special_tokens": 0}') == 1
    assert "ZeroDivisionError" in results(tmp_path)[1]["error"] and "text" in results(tmp_path)[2]


def test_the_input_is_read_a_line_at_a_time(tmp_path):
    (tmp_path / "in.jsonl").write_text(f'"{"x" * 1000}"\n' * 5000)
    tracemalloc.start()
    with open_lines(tmp_path / "in.jsonl", "--input") as lines:
        count = sum(1 for _ in lines)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000 and peak < 500_000


def test_the_input_may_be_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b'"a"\n\n"b"')
    os.close(writer)
    with open_lines(tmp_path / f"/dev/fd/{reader}", "--input") as lines:
        assert list(lines) == list(lines) == [(1, '"a"\n'), (3, '"b"')]
    os.close(reader)


def test_long_prompts_are_not_all_open_at_once(run, monkeypatch):
    submit, open_counts = BatchRun._submit, []

    def counted(self, *line):
        submit(self, *line)
        open_counts.append(len(self._open))

    monkeypatch.setattr("engine.cli.batch._MAX_OPEN_PROMPT_TOKENS", 200)
    monkeypatch.setattr(BatchRun, "_submit", counted)
    assert run(f'"{"x" * 100}"\n'.encode() * 8) == 0
    assert max(open_counts) <= 2
