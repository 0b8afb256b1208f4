import json

from engine.cli import main

from support.servers import running_server

WORKLOAD = ["--num-prompts", "3", "--input-len", "5", "--prefix-len", "2", "--output-len", "7"]


def check(report):
    assert (report["requests"], report["prompt_tokens"], report["output_tokens"]) == (3, 21, 21)
    assert report["output_tokens_per_second"] == 21 / report["seconds"]
    for name in ("time_to_first_token_ms", "time_between_tokens_ms"):
        assert 0 <= report[name]["median"] <= report[name]["p99"] <= 1000 * report["seconds"]


def test_offline(tiny_model, capsys):
    assert main(["bench", tiny_model, "--platform", "cpu", *WORKLOAD, "--json"]) == 0
    check(json.loads(capsys.readouterr().out))


def test_against_a_server(tiny_model, capsys):
    with running_server(tiny_model, "--platform", "cpu") as server:
        command = ["bench", "--base-url", server.url, *WORKLOAD]
        assert main([*command, "--json"]) == 0
        check(json.loads(capsys.readouterr().out))
        assert main(command) == 0
        assert "output tokens             21\n" in capsys.readouterr().out
        assert (
            main([*command, "--output-len", "600"]) == main([*command, "--dtype", "float32"]) == 1
        )
        assert "maximum context length" in capsys.readouterr().err
