"""The flags of `engine serve`, and its --config file."""

import pytest

from engine.cli import main


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Runs the command up to where it would start, and gives its two settings or its status."""
    calls = []
    monkeypatch.setattr("engine.server.run.serve", lambda *settings: calls.append(settings))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def serve(words, config=None):
        if config is not None:
            (tmp_path / "c.yaml").write_bytes(config.encode() if type(config) is str else config)
        flag = [] if config is None else ["--config", str(tmp_path / "c.yaml")]
        return main(["serve", *words.split(), *flag]) or calls.pop()

    return serve


def test_an_old_manifest_starts_with_warnings(serve, capsys):
    engine, server = serve("--model m -tp 2 --swap_space 4 --disable-log-requests")
    assert (engine.model, engine.tensor_parallel_size) == ("m", 2)
    assert (server.host, server.api_key, server.allowed_origins) == ("127.0.0.1", None, [])
    assert capsys.readouterr().err.count("has no effect") == 2


def test_a_flag_that_is_not_implemented_is_refused_by_name(serve, capsys):
    with pytest.raises(SystemExit, match="2"):
        serve("m --enable-lora --hf-token=secret")
    error = capsys.readouterr().err
    assert "--enable-lora is not implemented" in error and "--hf-token is not" in error
    assert "secret" not in error


def test_the_key_comes_from_the_environment_unless_given(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "one")
    assert serve("m")[1].api_key == ["one"]
    assert serve("m --api-key two three")[1].api_key == ["two", "three"]


CONFIG = """# A comment
model: from-file
port: 9000
max_model_len: 1K
served-model-name: [1.10, b]
api-key: 007
enable-prefix-caching: false
enforce-eager: yes
revision:
platform-option: {a: 1, b: 2}
allowed-origins: ["https://a.example/"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_as_they_were_typed(serve, encoding):
    engine, server = serve("", CONFIG.replace("\n", "\r\n").encode(encoding))
    assert (engine.model, engine.max_model_len, engine.revision) == ("from-file", 1024, None)
    assert (engine.enable_prefix_caching, engine.enforce_eager) == (False, True)
    assert (server.port, server.served_model_name, server.api_key) == (9000, ["1.10", "b"], ["007"])
    assert server.allowed_origins == ["https://a.example"]


def test_the_command_line_wins_over_the_file(serve):
    engine, server = serve("m --port 0 --no-enforce-eager --platform-option b=3", CONFIG)
    assert (engine.model, engine.enforce_eager, server.port) == ("m", False, 0)
    assert engine.platform_option == {"a": "1", "b": "3"}


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ("--api-key=", None, "--api-key is empty"),
        ("--step-timeout nan", None, "--step-timeout must be at least 1"),
        ("--allowed-origins example.com", None, "such as https://example.com"),
        ("--config /no/such.yaml", None, "No such file"),
        ("", "port: 1\nenable-lora: true", "line 2: --enable-lora is not implemented"),
        ("", "port: eighty", "line 1: argument --port: invalid int value"),
        ("", "max-model-len: 1\nmax_model_len: 2", "line 2: --max-model-len is set twice"),
        ("", "enforce-eager: maybe", "must be true or false"),
        ("", "port: [1, 2]", "takes a plain value"),
        ("", "api-key:", "--api-key is empty"),
        ("", "--port 80", "lines of `flag: value`"),
        ("", "port: 1\napi-key: 'secret", "line 2"),
    ],
)
def test_a_wrong_flag_is_one_line_that_names_it(serve, capsys, words, config, message):
    assert serve(f"m {words}", config) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "secret" not in line


def test_logging_requests_can_be_switched_off_and_not_on(serve, capsys):
    assert (
        serve("m --no-enable-log-requests") == serve("m", "enable-log-requests: no") == serve("m")
    )
    assert serve("m --enable-log-requests") == 1
    assert "--enable-log-requests is not implemented" in capsys.readouterr().err


def test_the_short_flag_of_speculation(serve):
    assert serve('m -sc {"method":"ngram"}')[0].speculation() is not None


@pytest.mark.parametrize(("size", "value"), [("1.5t", 15 * 10**11), ("2T", 2**41), ("7", 7)])
def test_a_size_takes_a_suffix(serve, size, value):
    assert serve(f"m --kv-cache-memory-bytes {size}")[0].kv_cache_memory_bytes == value


@pytest.mark.parametrize("size", ["1e999k", "nanM", "2GB", "k"])
def test_what_is_no_size_is_refused(serve, capsys, size):
    assert serve("m", f"max-model-len: {size}") == 1
    assert f"{size!r} is not a size" in capsys.readouterr().err


def test_a_path_in_a_config_file_may_begin_with_a_tilde(serve, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    names = ["model", "chat_template", "tokenizer", "download_dir", "generation_config"]
    engine, _ = serve("", "".join(f"{name}: ~/x\n" for name in names))
    assert [getattr(engine, name) for name in names] == ["/home/u/x"] * 5
