"""Discovery and selection, with plugins that are installed for one test."""

import logging

import pytest

from engine import LLM, ConfigError, PlatformError, SamplingParams
from engine.contract import Host, Unsupported
from engine.platforms.selection import select_platform

from support.plugins import cpu_variant, install_plugin

HOST = Host(packages={"torch": "2.13.0"})
NO_DRIVER = """
def probe(self, host):
    return Probe(status=Status.UNUSABLE, reason="no driver", remedy="modprobe toy")
"""


def test_openvino_is_preferred_to_cpu():
    from engine.platforms.host import this_host

    assert select_platform(this_host()).name == "openvino"
    assert select_platform(HOST).name == "cpu"


def test_the_flag_beats_the_variable():
    host = Host(packages=HOST.packages, environ={"ENGINE_PLATFORM": "tpu"})
    assert select_platform(host, "cpu").name == "cpu"
    with pytest.raises(PlatformError, match=r"No platform named 'tpu'.*cpu"):
        select_platform(host)


@pytest.mark.parametrize(
    ("source", "requires", "message"),
    [
        ("import toy_sdk", "core", "No module named 'toy_sdk'"),
        ("raise SystemExit(3)", "core", "SystemExit"),
        ("", "core", "no `engine_platform` hook"),
        ("raise AssertionError('imported')", "core>=7", "needs core>=7"),
        (cpu_variant("def probe(self, host): 1 / 0"), "core", "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_is_reported_and_hides_no_other(plugin_folder, source, requires, message):
    install_plugin(plugin_folder, "aaa", source, requires)
    with pytest.raises(PlatformError, match=f"engine-aaa 0.3 .*{message}"):
        select_platform(HOST, "aaa")
    assert select_platform(HOST, "cpu").name == "cpu"


def test_automatic_selection_reports_a_broken_plugin(plugin_folder, caplog):
    install_plugin(plugin_folder, "aaa", "import toy_sdk")
    with caplog.at_level(logging.WARNING):
        assert select_platform(HOST).name == "cpu"
    assert "toy_sdk" in caplog.text


def test_a_named_platform_that_is_unusable_is_an_error(plugin_folder):
    install_plugin(plugin_folder, "toy", cpu_variant(NO_DRIVER))
    with pytest.raises(PlatformError, match=r"no driver.*modprobe toy"):
        select_platform(HOST, "toy")


def test_two_plugins_with_one_name_are_both_named(plugin_folder):
    for distribution in ("engine-one", "engine-two"):
        install_plugin(plugin_folder, "toy", cpu_variant(), distribution=distribution)
    with pytest.raises(PlatformError, match=r"(engine-(one|two) .*){2}each provide toy"):
        select_platform(HOST, "toy")


def test_simulation_is_never_a_fallback():
    with pytest.raises(ConfigError, match="--simulate needs --platform"):
        select_platform(HOST, simulate=True)
    with pytest.raises(PlatformError, match="has no simulation"):
        select_platform(HOST, "cpu", simulate=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("dtypes=('float16',)", "cannot run --dtype float32"),
        (
            "static_shapes=True, "
            "buckets=(Bucket(sequences=1, query_len=8, context_len=64, logit_rows=1),)",
            "64 tokens at most.*--max-model-len",
        ),
    ],
)
def test_what_a_platform_lacks_is_refused_at_start(plugin_folder, tiny_model, changes, message):
    body = (
        f"def capabilities(self, *given): return replace(super().capabilities(*given), {changes})"
    )
    install_plugin(plugin_folder, "toy", cpu_variant(body))
    with pytest.raises(Unsupported, match=message):
        LLM(tiny_model, platform="toy", dtype="float32")


def test_a_ranks_environment_is_set_in_its_own_process_only(plugin_folder, tiny_model):
    body = """
    def capabilities(self, *given):
        return replace(super().capabilities(*given), environments=({"TOY_CORE": "3"},))
    def create_worker(self, config):
        import os
        assert os.environ["TOY_CORE"] == "3" and "TOY_CORE=3" in open("/proc/self/environ").read()
        return super().create_worker(config)
    """
    install_plugin(plugin_folder, "toy", cpu_variant(body))
    with LLM(tiny_model, platform="toy") as llm:
        assert llm.generate("Hi", SamplingParams(max_tokens=2))[0].finished
