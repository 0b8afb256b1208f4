"""`engine doctor MODEL`, and a start's own estimate, at real sizes on mock hosts."""

import json
import shlex
from dataclasses import replace
from functools import partial

import pytest

from engine import LLM, ConfigError
from engine.cli import _parser, main, serve
from engine.platforms.selection import select_platform
from engine.runtime.startup.planning import plan_worker

from support import hosts
from support.families import definition_of
from support.gguf_files import save_llama
from support.hosts import Machine
from support.hub import OLD
from support.plugins import HAS_NATIVE, cpu_variant, install_plugin

GIB = 1 << 30
_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
CONFIGS = {
    "8B": _LLAMA | dict(zip(_SIZES, (4096, 14336, 32, 32), strict=True)),
    "70B": _LLAMA | dict(zip(_SIZES, (8192, 28672, 80, 64), strict=True)),
}
# As published for Llama 3.1.
PARAMETERS = {"8B": 8_030_261_248, "70B": 70_553_706_496}
HOSTS = {
    "inf2.xlarge": (partial(hosts.neuron_host, chip="Inferentia2", count=1), 16),
    "inf2.48xlarge": (partial(hosts.neuron_host, chip="Inferentia2", count=12), 16),
    "trn1.2xlarge": (partial(hosts.neuron_host, chip="Trainium1", count=1), 16),
    "trn1.32xlarge": (partial(hosts.neuron_host, chip="Trainium1", count=16), 16),
    "trn2.48xlarge": (partial(hosts.neuron_host, chip="Trainium2", count=16), 24),
    "1 x A2": (partial(hosts.atlas_a2_host, count=1), 64),
    "8 x A2": (partial(hosts.atlas_a2_host, count=8), 64),
    "1 x MI300X": (partial(hosts.mi300x_host, count=1), 192),
    "8 x MI300X": (partial(hosts.mi300x_host, count=8), 192),
    "1 x H100": (partial(hosts.h100_host, count=1), 80),
    "8 x H100": (partial(hosts.h100_host, count=8), 80),
}


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    machine = Machine(tmp_path_factory.mktemp("host"))
    monkeypatch.setattr("engine.cli.doctor.this_host", lambda root: machine.host)
    monkeypatch.setattr("engine.runtime.start.this_host", lambda: machine.host)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")  # So that it is put back.
    return machine


@pytest.fixture
def model(tmp_path):
    def save(size, **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[size] | changes))
        return str(tmp_path)

    return save


@pytest.fixture
def doctor(capsys):
    def run(*words):
        status = main(["doctor", "--json", *words])
        return status, json.loads(capsys.readouterr().out)["model"]

    return run


def flags_of(command):
    words = shlex.split(command)
    assert words[:2] == ["engine", "serve"]
    return words[2:]


def check_command(machine, doctor, words, size, gibibytes):
    """The plugin accepts it, and it fits by a count that shares no code with the estimate."""
    status, found = doctor(*words)
    assert (status, found["fits"]) == (0, True), found
    figures = found["estimate"]
    settings, _ = serve.settings_of(_parser(["serve"]).parse_args(["serve", *words]))
    settings = replace(settings, max_model_len=figures["max_model_len"])
    config = plan_worker(settings, select_platform(machine.host), definition_of(settings.model))
    ranks = config.world_size
    token_bytes = CONFIGS[size]["num_hidden_layers"] * 2 * max(1, 8 // ranks) * 128 * 2
    weights = 2 * PARAMETERS[size] / ranks
    rope_tables = 2 * figures["max_model_len"] * 128 * 2
    # Each rank has whole norms, and at least one KV head.
    assert weights <= figures["weight_bytes"] - rope_tables < 1.025 * weights
    assert figures["cache_bytes"] == pytest.approx(figures["cache_tokens"] * token_bytes, rel=0.02)
    assert figures["concurrency"] == min(256, figures["cache_tokens"] // figures["max_model_len"])
    assert weights + figures["cache_bytes"] < 0.9 * gibibytes * GIB
    assert figures["max_model_len"] >= 4096 and figures["concurrency"] >= 1
    assert len(figures["graphs"]) == len(config.capabilities.buckets)
    if figures["platform"] == "neuron":
        assert figures["cache_bytes"] <= 0.3 * 0.9 * gibibytes * GIB
    return figures


@pytest.mark.parametrize(
    ("host", "size", "ranks"),
    [
        ("inf2.xlarge", "8B", 2),
        ("inf2.xlarge", "70B", None),
        ("inf2.48xlarge", "8B", 2),
        # Its 24 cores would hold it, but 12 and 24 do not divide 64 heads.
        ("inf2.48xlarge", "70B", None),
        ("trn1.2xlarge", "8B", 2),
        ("trn1.2xlarge", "70B", None),
        ("trn1.32xlarge", "70B", 16),
        ("trn2.48xlarge", "8B", 1),
        ("trn2.48xlarge", "70B", 8),
        ("1 x A2", "8B", 1),
        ("1 x A2", "70B", None),
        ("8 x A2", "70B", 4),
        ("1 x MI300X", "8B", 1),
        ("1 x MI300X", "70B", 1),
        ("1 x H100", "8B", 1),
        ("8 x H100", "70B", 4),
    ],
)
def test_the_printed_command_passes_the_plugins_planning(machine, doctor, model, host, size, ranks):
    equip, gibibytes = HOSTS[host]
    equip(machine)
    status, found = doctor(model(size))
    assert (status, found["fits"]) == ((0, True) if ranks == 1 else (1, False))
    if ranks is None:
        assert found["command"] is None and "No number of this host's devices" in found["problem"]
        return
    words = [model(size)] if ranks == 1 else flags_of(found["command"])
    assert check_command(machine, doctor, words, size, gibibytes)["tensor_parallel_size"] == ranks


def test_a_70b_fits_one_h100_in_4_bits(machine, doctor, model):
    HOSTS["1 x H100"][0](machine)
    status, found = doctor(model("70B"))
    assert status == 1 and "--quantization int4" in found["command"]
    awq = {"quant_method": "awq", "version": "GEMM"}
    vocabulary = 2 * 128256 * 8192
    for words, changes, bits in [
        (["-q", "int4"], {}, 8.25),
        ([], {"quantization_config": awq}, 16),
    ]:
        status, found = doctor(model("70B", **changes), "--max-model-len", "4096", *words)
        expected = ((PARAMETERS["70B"] - vocabulary) * 4.25 + vocabulary * bits) / 8
        assert status == 0
        assert found["estimate"]["weight_bytes"] == pytest.approx(expected, rel=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "size", "flags", "expected"),
    [
        # Trn1's runtime takes no 4 ranks.
        ("trn1.32xlarge", "8B", "-tp 4", "--tensor-parallel-size 8"),
        ("trn1.32xlarge", "8B", "--max-model-len 131072", "--tensor-parallel-size 8"),
        ("inf2.xlarge", "8B", "-tp 2 --max-model-len 131072", "--max-model-len auto"),
        ("8 x H100", "70B", "-tp 3", "--tensor-parallel-size 4"),
        ("1 x H100", "8B", "-tp 2", "--tensor-parallel-size 1"),
        ("1 x H100", "8B", "--gpu-memory-utilization 0.1", "--gpu-memory-utilization 0.9"),
        ("1 x H100", "8B", "--kv-cache-memory-bytes 70G", "--kv-cache-memory-bytes 5"),
        ("1 x H100", "8B", "--max-num-batched-tokens 1M", "--max-num-batched-tokens 2048"),
        ("8 x A2", "70B", "--distributed-executor-backend uni", "-backend mp"),
        ("1 x MI300X", "70B", "--dtype float32", "--dtype bfloat16"),
    ],
)
def test_flags_that_cannot_work_are_replaced(machine, doctor, model, host, size, flags, expected):
    equip, gibibytes = HOSTS[host]
    equip(machine)
    status, found = doctor(model(size), *flags.split())
    assert status == 1 and found["problem"] and expected in found["command"]
    check_command(machine, doctor, flags_of(found["command"]), size, gibibytes)


@pytest.mark.parametrize("host", ["inf2.xlarge", "8 x A2", "8 x MI300X", "8 x H100"])
def test_before_the_sdk_is_installed(machine, doctor, model, host):
    HOSTS[host][0](machine)
    ready = doctor(model("8B"), "-tp", "2")
    machine.packages(**dict.fromkeys(machine.host.packages)).packages(torch="2.13.0+cpu")
    assert (ready[0], doctor(model("8B"), "-tp", "2")) == (0, (1, ready[1]))


def test_the_text_on_a_mounted_host(tmp_path_factory, model, capsys, plugin_folder, monkeypatch):
    (plugin_folder / "torch.py").write_text("")  # Found only by the trial import, which it speeds.
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
    root = HOSTS["inf2.xlarge"][0](Machine(tmp_path_factory.mktemp("host"))).root
    (config := root / "serve.yaml").write_text(f"model: {model('8B')}\nport: 9000")
    flags = ["--config", str(config), "--api-key", "s3cret", "--no-enable-prefix-caching"]
    assert main(["doctor", "--sysroot", str(root), "--platform", "neuron", *flags]) == 1
    text = capsys.readouterr().out
    for words in ("is not installed", "weights: 15.0 GiB", "rung: 1", "prefill", "will not start"):
        assert words in text
    assert "s3cret" not in text and text.splitlines()[-1].strip() == (
        f"engine serve {model('8B')} --platform neuron --no-enable-prefix-caching "
        f'--api-key "$API_KEY" --config {config} --tensor-parallel-size 2'
    )


def test_a_context_that_is_shortened_comes_with_the_way_to_all_of_it(machine, doctor, model):
    hosts.h100_host(machine, 8)
    status, found = doctor(model("70B"), "-tp", "2")
    assert status == 0 and 4096 < found["estimate"]["max_model_len"] < 32768
    assert "the longest that fits" in found["warnings"][0]
    assert found["command"].endswith("-size 4") and found["command_max_model_len"] == 131072


def test_memory_that_is_not_known_can_be_given(machine, doctor, model):
    hosts.h100_host(machine, 2).remove("/proc")
    status, found = doctor(model("8B"))
    assert (status, found["fits"], found["estimate"]["cache_bytes"]) == (0, None, None)
    assert "--device-memory" in found["warnings"][0]
    status, found = doctor(model("8B"), "--device-memory", "16G")
    assert status == 1 and found["command"].endswith("--tensor-parallel-size 2")


@pytest.mark.skipif(not HAS_NATIVE, reason="it is not built")
@pytest.mark.parametrize(("gibibytes", "rounding"), [(12, "int8"), (8, "int4")])
def test_a_small_host_is_told_to_round_the_weights(machine, doctor, model, gibibytes, rounding):
    hosts.cpu_host(machine, 64).write("/sys/fs/cgroup/memory.max", f"{gibibytes * GIB}\n")
    status, found = doctor(model("8B"))
    assert status == 1 and found["command"].endswith(f"--quantization {rounding}")
    assert doctor(*flags_of(found["command"]))[0] == 0


@pytest.mark.skipif(not HAS_NATIVE, reason="it is not built")
def test_a_quantized_checkpoint_is_small_only_where_it_stays_packed(machine, doctor, model):
    hosts.cpu_host(machine, 12)
    awq = model("8B", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    status, found = doctor(awq, "--platform", "native", "--max-model-len", "256")
    # The files of Llama 3.1 8B in AWQ have 5.73 GB.
    assert status == 0 and found["estimate"]["weight_bytes"] == pytest.approx(5.73e9, rel=0.005)
    status, found = doctor(awq, "--platform", "cpu", "--dtype", "bfloat16")
    assert status == 1 and found["estimate"]["weight_bytes"] > 16e9


def test_wrong_input(machine, doctor, model, capsys):
    hosts.cpu_host(machine, 64)
    status, found = doctor(model("8B", model_type="unheard-of"))
    assert status == 1 and "transformers does not know" in found["problem"]
    status, found = doctor(model("8B"), "--platform", "cuda")
    assert (status, found["fits"]) == (1, None) and "devices are known" in found["problem"]
    for words, message in [(["-tp", "2"], "Name a model"), (["m", "--device-memory=0"], "above 0")]:
        assert main(["doctor", *words]) == 1 and message in capsys.readouterr().err


def test_neither_doctor_nor_a_start_that_cannot_fit_downloads(machine, doctor, hub, tmp_path):
    HOSTS["inf2.xlarge"][0](machine)
    files = {"config.json": json.dumps(CONFIGS["8B"]).encode(), "model.safetensors": b"16 GB"}
    hub.commits = {OLD: files}
    assert doctor("some/model", "--download-dir", str(tmp_path))[0] == 1
    with pytest.raises(ConfigError, match=r"not fit on neuron.*fits with --tensor-parallel-size 2"):
        LLM("some/model", download_dir=tmp_path)
    assert hub.sent == ["config.json"]


def test_a_gguf_file_is_judged_by_its_header(machine, doctor, hub, tmp_path):
    save_llama(path := tmp_path / "m-Q4_K.gguf", types=("Q4_K", "Q6_K"))
    hub.commits = {OLD: {path.name: path.read_bytes()}}
    hosts.cpu_host(machine, 8)
    local = doctor(str(path))[1]["estimate"]
    assert doctor("some/model:Q4_K", "--download-dir", str(tmp_path))[1]["estimate"] == local
    machine.write("/proc/meminfo", "MemTotal: 100 kB")
    with pytest.raises(ConfigError, match="does not fit"):
        LLM("some/model:Q4_K", download_dir=tmp_path)
    assert hub.sent == []


def test_a_start_stops_only_when_it_is_sure(machine, tiny_model, plugin_folder, caplog):
    hosts.cpu_host(machine, 1).write("/proc/meminfo", "MemTotal: 100 kB")
    with pytest.raises(ConfigError, match="does not fit on cpu"):
        LLM(tiny_model, platform="cpu")
    install_plugin(plugin_folder, "old", cpu_variant("refine_memory_estimate = None"))
    LLM(tiny_model, platform="old").close()
    for sizes in ("MemTotal: 100 kB\nSwapTotal: 9999 kB", "MemTotal: 9999 kB\nMemAvailable: 1 kB"):
        machine.write("/proc/meminfo", sizes)
        LLM(tiny_model, platform="cpu").close()
    assert caplog.text.count("may not fit") == 3
