"""Ordinary mistakes and shortages get a message that helps, not a traceback or a hang."""

import os
import signal

import pytest

from engine import LLM, ConfigError, EngineDeadError, EngineError, RequestError, SamplingParams
from engine.cli import main

from support.plugins import cpu_variant, install_plugin


@pytest.mark.parametrize("prompt", ["x" * 600, "x" * 40_000, {"prompt_token_ids": [1] * 600}])
def test_an_overlong_prompt_has_the_words_that_clients_look_for(tiny_llm, prompt):
    with pytest.raises(RequestError, match=r"^This model's maximum context length is 512 tokens"):
        tiny_llm.generate(prompt)


@pytest.mark.parametrize(
    ("command", "typed", "meant"),
    [
        ("serve", "--max-model-length=9", "--max-model-len"),
        ("serve", "--prot=9", "--port"),
        ("serve", "--API_KEY=x", "--api-key"),
        ("chat", "--temp=1", "--temperature"),
        ("chat", "-dtype", "--dtype"),
        ("doctor", "--platfrom=cpu", "--platform"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(capsys, command, typed, meant):
    with pytest.raises(SystemExit):
        main([command, typed])
    error = capsys.readouterr().err
    assert f"Did you mean {meant}?" in error and "not implemented" not in error


def test_so_do_a_keyword_and_a_key_of_the_config_file(tmp_path, capsys):
    with pytest.raises(ConfigError, match=r"max_num_seq is unknown. Did you mean max_num_seqs\?"):
        LLM("any", max_num_seq=1)
    (tmp_path / "c.yaml").write_text("quantisation: int8")
    assert main(["serve", "any", "--config", str(tmp_path / "c.yaml")]) == 1
    assert "Did you mean --quantization?" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["uni", pytest.param("mp", marks=pytest.mark.slow)])
def test_a_kv_cache_that_cannot_be_allocated(tiny_model, backend):
    with pytest.raises(ConfigError, match=r"not enough memory for the KV.*--kv-cache-memory-bytes"):
        LLM(
            tiny_model,
            platform="cpu",
            kv_cache_memory_bytes=1 << 60,
            distributed_executor_backend=backend,
        )


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("MemoryError()", ConfigError),
        ("RuntimeError('HIP out of memory. Tried to allocate 2 GiB')", ConfigError),
        ("OSError(12, 'Cannot allocate memory')", ConfigError),
        ("RuntimeError('a bug')", RuntimeError),
    ],
)
def test_weights_that_cannot_be_allocated(plugin_folder, tiny_model, error, kind):
    body = f"""
    def create_worker(self, config):
        def load(model):
            raise {error}
        worker = super().create_worker(config)
        worker.load = load
        return worker
    """
    install_plugin(plugin_folder, "toy", cpu_variant(body))
    with pytest.raises(kind, match=r"not enough memory for the model.*--dtype bfloat16|^a bug"):
        LLM(tiny_model, platform="toy")


def test_a_file_that_cannot_be_mapped_is_not_called_damaged(tiny_model, monkeypatch):
    def fail(*_):
        raise OSError("Cannot allocate memory (os error 12)")

    monkeypatch.setattr("engine.models.checkpoints.weight_files.safe_open", fail)
    with pytest.raises(ConfigError, match="not enough memory for the model"):
        LLM(tiny_model, platform="cpu")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_no_parent(tiny_llm):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            with pytest.raises(EngineDeadError, match="forked"):
                tiny_llm.generate("Hi")
            with pytest.raises(EngineDeadError, match="forked"):
                tiny_llm.chat([{"role": "user", "content": "Hi"}])
            tiny_llm.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert tiny_llm.generate("Hi", SamplingParams(max_tokens=2))[0].finished


def test_enforce_eager_is_passed_over_only_where_nobody_named_the_platform(
    plugin_folder, tiny_model, caplog
):
    body = """
    def probe(self, host):
        return replace(super().probe(host), priority=50)

    def capabilities(self, probe, model, config):
        if config.enforce_eager:
            raise Unsupported("Drop --enforce-eager.")
        return super().capabilities(probe, model, config)
    """
    install_plugin(plugin_folder, "toy", cpu_variant(body))
    LLM(tiny_model, enforce_eager=True).close()
    assert "--enforce-eager has no effect: toy" in caplog.text
    with pytest.raises(EngineError, match="Drop --enforce-eager"):
        LLM(tiny_model, enforce_eager=True, platform="toy")
