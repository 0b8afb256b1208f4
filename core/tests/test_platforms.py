"""Discovery and selection, with plugins that are installed for one test."""

import logging
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from engine import LLM, ConfigError, EngineError, PlatformError, SamplingParams
from engine.contract import Config, Feature, Host, ModelSpec, Unsupported
from engine.platforms.discovery import plugin_named
from engine.platforms.features import FEATURES_BY_RELEASE
from engine.platforms.selection import select_platform

from support.families import save_family
from support.hosts import Machine
from support.plugins import HAS_NATIVE, cpu_variant, install_frozen_numpy, install_plugin

HOST = Host(root=Path("/no-such-root"), packages={"torch": "2.13.0"})
BEST_ON_HOST = "native" if HAS_NATIVE else "cpu"
NO_DRIVER = """
def probe(self, host):
    return Probe(status=Status.UNUSABLE, reason="no driver", remedy="modprobe toy")
"""


def accelerator(body=""):
    return cpu_variant(f"accelerator = True\n{textwrap.dedent(body)}")


def test_a_plain_machine_runs_on_its_cpu_quietly(tmp_path, caplog):
    machine = Machine(tmp_path).packages(torch="2.13.0", openvino="2026.4").env(PATH="/usr/bin/x")
    machine.write("/usr/bin/x/nvcc").write("/.dockerenv").env(APPTAINER_CACHEDIR="/scratch")
    assert select_platform(machine.host).name == ("native" if HAS_NATIVE else "openvino")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert select_platform(HOST).name == BEST_ON_HOST


def test_the_flag_beats_the_variable():
    host = replace(HOST, environ={"ENGINE_PLATFORM": "tpu"})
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
        (cpu_variant("def probe(self, host): raise SystemExit"), "core", "probe: SystemExit"),
        (cpu_variant("def probe(self, host): pass"), "core", "None, not a Probe"),
        (cpu_variant("def probe(*_): return Probe(status=Status.READY)"), "core", "no device"),
        (
            cpu_variant("def probe(*_): return Probe(status=Status.ABSENT, priority='1')"),
            "core",
            "not an integer",
        ),
    ],
)
def test_a_broken_plugin_is_reported_and_hides_no_other(plugin_folder, source, requires, message):
    install_plugin(plugin_folder, "aaa", source, requires)
    with pytest.raises(PlatformError, match=f"engine-aaa 0.3 .*{message}"):
        select_platform(HOST, "aaa")
    assert select_platform(HOST, "cpu").name == "cpu"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import toy_sdk", "toy_sdk"),
        (accelerator("def probe(self, host): 1 / 0"), "ZeroDivisionError"),
        (accelerator(NO_DRIVER), "no driver.*modprobe toy"),
    ],
)
def test_an_accelerator_in_trouble_is_no_reason_to_use_the_cpu(plugin_folder, source, message):
    install_plugin(plugin_folder, "aaa", source)
    with pytest.raises(PlatformError, match=f"(?s)--platform cpu.*{message}"):
        select_platform(HOST)


def test_trouble_that_is_not_in_the_way_is_a_warning(plugin_folder, caplog):
    install_plugin(plugin_folder, "aaa", cpu_variant("def probe(self, host): 1 / 0"))
    assert select_platform(HOST).name == BEST_ON_HOST
    assert "ZeroDivisionError" in caplog.text
    install_plugin(plugin_folder, "bbb", "import toy_sdk")
    install_plugin(plugin_folder, "ccc", accelerator())
    assert select_platform(HOST).name == "ccc"
    assert "toy_sdk" in caplog.text


def test_of_several_candidates_both_are_named(plugin_folder, caplog):
    better = "def probe(self, host): return replace(super().probe(host), priority=100)"
    install_plugin(plugin_folder, "aaa", accelerator())
    install_plugin(plugin_folder, "bbb", accelerator(better))
    with caplog.at_level(logging.INFO, "engine"):
        assert select_platform(HOST).name == "bbb"
    assert re.search(r"Platform: bbb, .*aaa, bbb.*--platform", caplog.text)


def test_a_negative_priority_runs_only_if_named(plugin_folder):
    shy = "def probe(self, host): return replace(super().probe(host), priority=-1{})"
    install_plugin(plugin_folder, "aaa", accelerator(shy.format("")))
    install_plugin(plugin_folder, "bbb", accelerator(shy.format(", status=Status.UNUSABLE")))
    assert select_platform(HOST).name == BEST_ON_HOST
    assert select_platform(HOST, "aaa").name == "aaa"
    with pytest.raises(PlatformError, match="granted no device"):
        select_platform(replace(HOST, environ={"SLURM_JOB_ID": "7"}))


@pytest.mark.parametrize("text", [b"[scripts]\nno equals sign", b"\xff"])
def test_malformed_entry_points_hide_no_platform(plugin_folder, caplog, text):
    install_plugin(plugin_folder, "aaa", "")
    (plugin_folder / "engine_aaa-0.3.dist-info/entry_points.txt").write_bytes(text)
    assert select_platform(HOST).name == BEST_ON_HOST
    assert "entry_points.txt of engine-aaa" in caplog.text


def test_a_named_platform_loads_no_other(plugin_folder):
    install_plugin(plugin_folder, "aaa", accelerator())
    assert select_platform(HOST, "cpu").name == "cpu"
    assert "engine_aaa" not in sys.modules


@pytest.mark.parametrize(
    "source",
    [
        "import threading; threading.Event().wait()",
        accelerator("def probe(self, host): import threading; threading.Event().wait()"),
    ],
    ids=["load", "probe"],
)
def test_a_plugin_that_hangs_is_given_up(plugin_folder, monkeypatch, source):
    monkeypatch.setattr("engine.platforms.probing._SECONDS", 0.2)
    name = f"hang{len(source)}"  # The stuck thread keeps the import lock of its module's name.
    install_plugin(plugin_folder, name, source)
    with pytest.raises(PlatformError, match=f"engine-{name} 0.3 .*timed out"):
        select_platform(HOST, name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise OSError('libtoy.so: not found')", "OSError: libtoy.so: not found"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("import os; raise ValueError(os.environ['TOY'])", "ValueError: quiet"),
    ],
)
def test_an_sdk_that_does_not_load_gives_its_real_error(plugin_folder, source, message):
    body = """
    def probe(self, host):
        imports = {"json": "never", "toy_sdk": "source toy.sh"}
        return replace(super().probe(host), imports=imports, import_environ={"TOY": "quiet"})
    """
    install_plugin(plugin_folder, "toy", accelerator(body))
    (plugin_folder / "toy_sdk.py").write_text(source)
    with pytest.raises(PlatformError, match=f"`import toy_sdk` fails with {message}.\n.*toy.sh"):
        select_platform(replace(HOST, python_path=(plugin_folder,)))


def test_a_login_node_with_no_accelerator_plugin_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(
        "engine.platforms.selection.installed_plugins", lambda: {"cpu": plugin_named("cpu")}
    )
    assert select_platform(replace(HOST, environ={"SLURM_JOB_ID": "7"})).name == "cpu"


def test_the_diagnosis_comes_before_the_model_is_looked_for(plugin_folder):
    install_plugin(plugin_folder, "toy", accelerator(NO_DRIVER))
    with pytest.raises(PlatformError, match="modprobe toy"):
        LLM(plugin_folder / "no-such-model", platform="toy")


def test_a_named_platform_that_is_unusable_is_an_error(plugin_folder):
    install_plugin(plugin_folder, "toy", cpu_variant(NO_DRIVER))
    with pytest.raises(PlatformError, match=r"(?s)no driver.*modprobe toy"):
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


def preferred(priority, refusal="", more=""):
    """The body of a platform that outranks those that are installed."""
    return f"""
def probe(self, host): return replace(super().probe(host), priority={priority})
def capabilities(self, *given):
    if {refusal!r}:
        raise Unsupported({refusal!r})
    return super().capabilities(*given)
def create_worker(self, config):
    raise EngineError(f"{{__name__}} runs with {{config.options}}")
{more}
"""


def test_the_next_cpu_platform_takes_what_the_best_refuses(plugin_folder, tiny_model, caplog):
    install_plugin(plugin_folder, "aaa", cpu_variant(preferred(70)))
    install_plugin(plugin_folder, "bbb", cpu_variant(preferred(80)))
    install_plugin(plugin_folder, "ccc", cpu_variant(preferred(90, "No llamas.")))
    with pytest.raises(EngineError, match="engine_bbb runs"):
        LLM(tiny_model)
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert warnings == ["Running on bbb instead. ccc: No llamas."]
    with pytest.raises(Unsupported, match=r"^No llamas\.$"):
        LLM(tiny_model, platform="ccc")


def test_installing_a_faster_platform_loses_no_model(tmp_path):
    with LLM(save_family(tmp_path, "mixtral")) as llm:
        assert llm.generate("Hi", SamplingParams(max_tokens=2))[0].finished


def test_an_accelerator_that_refuses_is_not_replaced(plugin_folder, tiny_model):
    install_plugin(plugin_folder, "aaa", accelerator(preferred(100, "No llamas.")))
    with pytest.raises(Unsupported, match=r"^No llamas\.$"):
        LLM(tiny_model)


def test_if_all_refuse_each_says_why(plugin_folder, tiny_model):
    install_plugin(plugin_folder, "aaa", cpu_variant(preferred(90, "No llamas.")))
    with pytest.raises(Unsupported, match=r"(?s)\naaa: No llamas.*\ncpu: .*--kv-cache-dtype"):
        LLM(
            tiny_model,
            kv_cache_dtype="int8",
            tensor_parallel_size=2,
            distributed_executor_backend="ray",
        )
    with pytest.raises(ConfigError, match=r"^--max-model-len 9999 is past"):
        LLM(tiny_model, max_model_len=9999)


def test_an_option_says_which_cpu_platform_is_meant(plugin_folder, tiny_model):
    option = "options = {{{!r}: Option(default='', help='')}}".format
    install_plugin(plugin_folder, "aaa", cpu_variant(preferred(90)))
    install_plugin(plugin_folder, "bbb", cpu_variant(preferred(80, "No llamas.", option("fur"))))
    install_plugin(plugin_folder, "ccc", cpu_variant(preferred(70, "", option("chip"))))
    with pytest.raises(EngineError, match=r"engine_ccc runs with {'chip': 'GPU'}"):
        LLM(tiny_model, platform_option={"chip": "GPU"})
    with pytest.raises(Unsupported, match=r"^No llamas\.$"):
        LLM(tiny_model, platform_option={"fur": "long"})
    with pytest.raises(ConfigError, match=r"ccc has no option 'chop'. It has: chip"):
        LLM(tiny_model, platform_option={"chop": "GPU"})


@pytest.mark.parametrize("name", ["native", "openvino"])
def test_a_cpu_platform_that_is_not_installed_has_an_install_line(monkeypatch, name):
    monkeypatch.setattr("engine.platforms.discovery.installed_plugins", dict)
    with pytest.raises(PlatformError, match=f"pip install . ./plugins/engine-{name} "):
        select_platform(HOST, name)


def features_of(name):
    model = ModelSpec(architecture="Toy", vocab_size=8, hidden_size=8, layers=())
    config = Config(max_model_len=8, max_num_seqs=1, max_num_batched_tokens=8)
    return select_platform(HOST, name).capabilities(model, config).features


def test_each_feature_has_one_release_and_the_reference_has_them_all():
    listed = [feature for added in FEATURES_BY_RELEASE.values() for feature in added]
    assert sorted(listed) == sorted(Feature) == sorted(features_of("cpu"))


@pytest.mark.parametrize(
    ("requires", "has_new_ones"),
    [
        ("core>=1.0,<2", False),
        ("core>=1.0.2", False),
        ("Core~=1.0", False),
        ("core", False),
        ("core>=1.1,<2", True),
        ("core>=1.0; extra == 'test'", True),
        ("numpy", True),
    ],
)
def test_a_plugin_has_the_features_of_its_oldest_core(plugin_folder, requires, has_new_ones):
    install_plugin(plugin_folder, "toy", cpu_variant(), requires)
    old = {"overlap", "experts", "tensor_parallel", "torch_modules"}
    assert features_of("toy") == (set(Feature) if has_new_ones else old)


def test_a_plugin_for_1_0_that_declares_every_feature_still_runs(
    plugin_folder, monkeypatch, tiny_model, caplog
):
    source = """
    from dataclasses import replace
    from engine.contract import Feature, hookimpl
    from engine_frozen_numpy import NumpyPlatform

    class Platform(NumpyPlatform):
        def capabilities(self, *given):
            lacking = {Feature.OVERLAP, Feature.EXPERTS, Feature.TORCH_MODULES}
            return replace(super().capabilities(*given), features=frozenset(Feature) - lacking)

    @hookimpl
    def engine_platform():
        return Platform()
    """
    install_frozen_numpy(plugin_folder, monkeypatch)
    install_plugin(plugin_folder, "claims-all", source, "core>=1.0,<2")
    with LLM(tiny_model, platform="claims-all") as llm:
        assert llm.generate("Hi", SamplingParams(max_tokens=2))[0].finished
    with pytest.raises(Unsupported, match="lora"):
        LLM(tiny_model, platform="claims-all", enable_lora=True)
    assert len(re.findall(r"ignored: .*lora.* core>=1\.1", caplog.text)) == 1
