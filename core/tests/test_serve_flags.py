"""The flags of `engine serve`, and its --config file."""

import os
from dataclasses import fields

import pytest

from engine import ConfigError, _vllm_flags
from engine._settings import Settings
from engine.cli import main
from engine.cli.flag_syntax import normalize_argv
from engine.server.settings import ServerSettings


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


@pytest.mark.parametrize(
    ("words", "config"),
    [
        (
            "--swap_space 4 -pp 1 -O3 -cc.mode=3 --no-headless --cudagraph-capture-sizes 1 2",
            None,
        ),
        (
            "",
            "swap_space: 4\npipeline-parallel-size: 1\noptimization-level: 3\n"
            "compilation-config: {mode: 3}\nheadless: false\ncudagraph-capture-sizes: [1, 2]",
        ),
    ],
)
def test_flags_without_effect_change_nothing_and_share_one_line(serve, capsys, words, config):
    assert serve(f"--model m {words}", config) == serve("m")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.count("--") == 6 and "--swap-space" in line and "no effect" in line


def test_another_loader_or_drafter_has_no_effect(serve, capsys):
    assert serve("m --load-format runai_streamer -sc.method qwen3_next_mtp") == serve("m")
    (line,) = capsys.readouterr().err.splitlines()
    assert "--load-format runai_streamer" in line and "--speculative-config" in line
    assert serve("m -sc.method eagle -sc.rejection_sample_method synthetic") == 1


def test_each_flag_that_would_matter_is_refused_with_its_reason(serve, capsys):
    with pytest.raises(SystemExit, match="2"):
        serve("m --enable-sleep-mode --hf-token=secret -pp 2 -ac.use_non_causal true --frobnicate")
    error = capsys.readouterr().err
    for message in (
        "--enable-sleep-mode is not implemented: weights are loaded once",
        "--hf-token is not implemented: set HF_TOKEN",
        "--pipeline-parallel-size is implemented only as 1",
        "--attention-config is implemented only with the keys backend",
        "--frobnicate is not implemented",
    ):
        assert message in error
    assert "secret" not in error


def test_keywords_follow_the_same_table():
    keywords = {"tokenizer_mode": "auto", "cpu_offload_gb": 0.0, "block_size": 32, "hf_token": None}
    with pytest.warns(match="^tokenizer_mode, cpu_offload_gb, block_size have no effect") as caught:
        assert Settings.from_keywords(model="m", **keywords) == Settings(model="m")
    assert len(caught) == 1
    with pytest.raises(ConfigError, match="logprobs_mode is implemented only as raw_logprobs"):
        Settings.from_keywords(model="m", logprobs_mode="processed_logprobs")


def test_the_table_names_no_flag_twice_and_hides_no_setting():
    names = [name for name, _ in _vllm_flags._flags()]
    assert len(names) == len(set(names))
    own = {item.name for kind in (Settings, ServerSettings) for item in fields(kind)}
    assert own & _vllm_flags.VLLM_FLAGS.keys() == {"disable_log_stats"}
    for flag in _vllm_flags.ALIASES.values():
        assert flag[2:].replace("-", "_") in own | _vllm_flags.VLLM_FLAGS.keys()


@pytest.mark.parametrize(
    ("words", "config"),
    [
        (
            "--hf_overrides.a_b.c=1e6 --hf-overrides.a_b.d -2 --hf-overrides.e+ x,y "
            "--hf-overrides.e+=z --hf-overrides.f False --hf-overrides.g=u=1.5",
            None,
        ),
        ("", "hf_overrides:\n  a_b: {c: 1e6, d: -2}\n  e: [x, y, z]\n  f: no\n  g: u=1.5"),
        (
            "",
            """hf-overrides: '{"a_b": {"c": 1e6, "d": -2}, """
            """\n  "e": ["x", "y", "z"], "f": false, "g": "u=1.5"}'""",
        ),
        (
            "",
            "hf-overrides.a_b: {c: 1e6}\nhf-overrides.a_b.d: -2\nhf-overrides.e+: x,y,z\n"
            "hf-overrides.f: no\nhf-overrides.g: u=1.5",
        ),
    ],
)
def test_json_may_be_whole_or_dotted(serve, words, config):
    expected = {"a_b": {"c": 1e6, "d": -2}, "e": ["x", "y", "z"], "f": False, "g": "u=1.5"}
    assert serve(f"m {words}", config)[0].hf_overrides == expected


@pytest.mark.parametrize("prompt", ["-a_b=1 or 2", "-x.y=3, so y is"])
def test_a_prompt_that_begins_with_a_dash_stays_as_it_is(prompt):
    assert normalize_argv(["--prompt", prompt]) == ["--prompt", prompt]


def test_a_dotted_flag_ends_a_list_and_a_value_with_dots_is_no_flag(serve):
    engine, server = serve("--served-model-name a_1.5 -cc.mode=3 org/m_1.5 --revision=v_1.0")
    assert (engine.model, engine.revision) == ("org/m_1.5", "v_1.0")
    assert server.served_model_name == ["a_1.5"]


def test_the_backend_of_replicas_is_that_of_all_workers(serve):
    engine, _ = serve("m -dp 2 -dpb ray")
    assert (engine.data_parallel_size, engine.distributed_executor_backend) == (2, "ray")


def test_log_levels(serve, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    assert not serve("m --log-level debug")[1].disable_uvicorn_access_log
    assert os.environ["VLLM_LOGGING_LEVEL"] == "DEBUG"
    assert serve("m --uvicorn-log-level warning")[1].disable_uvicorn_access_log


def test_automatic_tool_choice_alone_picks_the_format(serve):
    assert serve("m --enable-auto-tool-choice")[1].tool_call_parser == "auto"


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
allowed-media-domains: []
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
        ("--hf-overrides.a", None, "--hf-overrides.a needs a value"),
        ("--hf-overrides {} --hf-overrides.a=1", None, "both whole and with dots"),
        ("--hf-overrides {a:1}", None, "--hf-overrides must be a JSON object"),
        ("-dpb ray --distributed-executor-backend mp", None, "are one setting here"),
        ("", "port: 1\nhf-overrides: '{a: 1}'", "line 2: --hf-overrides must be a JSON object"),
        ("", "hf-overrides: &a {b: *a}", "cannot be written as JSON"),
        ("", "hf-token: secret", "line 1: --hf-token is not implemented: set HF_TOKEN"),
        ("", "ssl-certfile:", "--ssl-certfile is empty"),
        ("--api-key=", None, "--api-key is empty"),
        ("--step-timeout nan", None, "--step-timeout must be at least 1"),
        ("--allowed-origins example.com", None, "such as https://example.com"),
        ("--config /no/such.yaml", None, "No such file"),
        ("", "port: 1\nheadless: true", "line 2: --headless is not implemented"),
        ("", "port: eighty", "line 1: argument --port: invalid int value"),
        ("", "max-model-len: 1\nmax_model_len: 2", "line 2: --max-model-len is set twice"),
        ("", "enforce-eager: maybe", "must be true or false"),
        ("", "port: [1, 2]", "takes a plain value"),
        ("", "api-key:", "--api-key is empty"),
        ("", "api-key: []", "--api-key is empty"),
        ("", "config: other.yaml", "line 1: --config is"),
        ("", "max-model-length: 8", "Did you mean --max-model-len?"),
        ("", "--port 80", "lines of `flag: value`"),
        ("", "port: 1\napi-key: 'secret", "line 2"),
    ],
)
def test_a_wrong_flag_is_one_line_that_names_it(serve, capsys, words, config, message):
    assert serve(f"m {words}", config) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "secret" not in line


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
