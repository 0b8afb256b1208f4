import os
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from engine.contract import Unsupported

XLA = {"torch-neuronx": "2.9.0.2.15.32035", "torch-xla": "2.9.0"}
LITE = {"libtorch-neuronx-lite": "2.11.0.1.0.1284"}


def shapes(config):
    return [(b.context_len, b.sequences, b.query_len) for b in config.capabilities.buckets]


def test_automatic_buckets_narrow_as_the_context_grows(configure):
    assert shapes(configure("inf2", XLA, max_model_len=8192)) == [
        *[(1024, 1, 128), (1024, 1, 512), (1024, 1, 1), (1024, 8, 1), (1024, 32, 1)],
        *[(8192, 1, 512), (8192, 1, 1), (8192, 8, 1)],
    ]
    assert shapes(configure("inf2", XLA, max_model_len=131072))[-2:] == [
        (131072, 1, 64),
        (131072, 1, 1),
    ]


@pytest.mark.parametrize(("longest", "chunk"), [(8192, 32), (131072, 2)])
def test_simulation_starts_with_four_small_buckets(configure, longest, chunk):
    assert shapes(configure(max_model_len=longest)) == [
        *[(512, 1, 128), (512, 4, 1), (longest, 1, chunk), (longest, 1, 1)]
    ]


def test_buckets_stay_within_the_limits(configure):
    assert shapes(configure("inf2", XLA, max_model_len=50, max_num_seqs=2)) == [
        *[(50, 1, 50), (50, 1, 1), (50, 2, 1)]
    ]
    assert shapes(configure(max_num_batched_tokens=1)) == [(512, 1, 1)]


def test_options_choose_the_buckets_and_the_full_context_is_kept(configure):
    options = {"context_buckets": "64", "token_buckets": "100", "batch_buckets": "4, 2,4"}
    assert shapes(configure(options=options)) == [
        *[(64, 1, 64), (64, 2, 1), (64, 4, 1), (512, 1, 100), (512, 2, 1), (512, 4, 1)]
    ]


@pytest.mark.parametrize("text", ["", "0", "-4", "1,,2", "1.5", "8 32", "²", "9" * 5000])
def test_a_bad_list_of_sizes_is_refused(configure, text):
    with pytest.raises(Unsupported, match="batch_buckets takes auto, or positive whole numbers"):
        configure(options={"batch_buckets": text})


def test_eager_is_refused(configure):
    with pytest.raises(Unsupported, match="Drop --enforce-eager"):
        configure(enforce_eager=True)


@pytest.mark.parametrize(
    ("chip", "packages", "ranks", "compiler", "pjrt"),
    [
        ("inf2", XLA, 1, "XlaCompiler", "NEURON"),
        ("trn1", XLA | LITE, 2, "XlaCompiler", "NEURON"),
        ("trn2", XLA, 1, "XlaCompiler", "NEURON"),
        ("trn2", XLA | LITE, 1, "DynamoCompiler", "CPU"),
        (None, {}, 1, "DynamoCompiler", "CPU"),
        (None, {"torch-xla": "2.9.0"}, 1, "XlaCompiler", "CPU"),
        (None, {"torch-xla": "2.9.0"}, 2, "DynamoCompiler", "CPU"),
        (None, {"torch-xla": "2.9.0", "torch": "2.13.0"}, 1, "DynamoCompiler", "CPU"),
    ],
)
def test_the_installed_sdk_chooses_the_compiler(
    platform, configure, chip, packages, ranks, compiler, pjrt
):
    config = configure(chip, packages, world_size=ranks)
    platform.create_worker(config).close()
    assert type(platform.create_compiler(config)).__name__ == compiler
    found = [(e["PJRT_DEVICE"], e["TPU_SKIP_MDS_QUERY"]) for e in config.capabilities.environments]
    assert found == [(pjrt, "1")] * ranks


def test_each_rank_gets_a_core_of_its_own(configure):
    first, second = configure("inf2", XLA, world_size=2).capabilities.environments
    assert (first["NEURON_RT_VISIBLE_CORES"], second["NEURON_RT_VISIBLE_CORES"]) == ("4", "5")
    assert second["NEURON_PJRT_PROCESS_INDEX"] == "1"
    assert second["NEURON_PJRT_PROCESSES_NUM_DEVICES"] == "1,1"
    with pytest.raises(Unsupported, match="Lower --tensor-parallel-size"):
        configure("inf2", XLA, world_size=4)


@pytest.mark.parametrize(
    ("chip", "cores", "taken", "refused", "offer"),
    [
        ("inf2", 24, 4, 16, "1, 2, 4, 8, 12, 24"),
        ("trn1", 32, 16, 4, "1, 2, 8, 16, 32"),
        ("trn2", 4, 4, 3, "1, 2, 4"),
    ],
)
def test_only_rank_counts_that_aws_lists(configure, chip, cores, taken, refused, offer):
    config = configure(chip, XLA, cores=range(cores), world_size=taken)
    assert len(config.capabilities.environments) == taken
    with pytest.raises(Unsupported, match=rf"{refused} ranks on {chip}.* one of {offer}\.$"):
        configure(chip, XLA, cores=range(cores), world_size=refused)


@pytest.mark.parametrize("cores", [(3, 5), (1, 0)])
def test_ranks_need_consecutive_cores(configure, cores):
    assert configure("inf2", XLA, cores=cores).capabilities.environments
    with pytest.raises(Unsupported, match=r"consecutive.*NEURON_RT_VISIBLE_CORES=0-1"):
        configure("inf2", XLA, cores=cores, world_size=2)


def test_the_fingerprint_follows_sdk_chip_and_flags(platform, configure, monkeypatch):
    configs = [
        configure("inf2", XLA),
        configure("trn1", XLA),
        configure("inf2", XLA | {"neuronx-cc": "2.27"}),
    ]
    found = {platform.create_compiler(config).fingerprint() for config in configs}
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    assert len(found | {platform.create_compiler(configs[0]).fingerprint()}) == 4


@pytest.mark.parametrize(("weights", "cache"), [(1, 2.4), (7, 1), (9, 0)])
def test_the_cache_gets_a_share_of_what_the_weights_leave(configure, weights, cache):
    from engine_neuron._xla import XlaDevice

    device = XlaDevice(configure("inf2", XLA, memory_utilization=0.5))
    device.weight_bytes = weights << 30
    assert device.cache_bytes(1024, None) == int(cache * 2**30)


@pytest.mark.parametrize("given", [None, "s3://bucket/graphs"])
def test_the_sdk_keeps_its_graphs_in_the_compile_cache(configure, monkeypatch, given):
    from engine_neuron._xla import XlaDevice

    monkeypatch.setattr(os, "environ", {"NEURON_COMPILE_CACHE_URL": given} if given else {})
    config = replace(configure("inf2", XLA), cache_dir=Path("/cache"))
    XlaDevice(config).prepare_sdk("NEURON_COMPILE_CACHE_URL")
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == (given or "/cache/graphs")


def test_the_sdk_finds_its_compiler_in_an_environment_that_is_not_activated(configure, monkeypatch):
    from engine_neuron._xla import XlaDevice

    monkeypatch.setattr(os, "environ", {"PATH": "/bin"})
    XlaDevice(configure("inf2", XLA)).prepare_sdk("NEURON_COMPILE_CACHE_URL")
    assert os.environ["PATH"] == f"{sysconfig.get_path('scripts')}:/bin"


@pytest.mark.parametrize("chip", ["inf2", None])
def test_lazy_xla_traces_views_alike_on_a_chip_and_in_simulation(configure, chip):
    (environment,) = configure(chip, XLA).capabilities.environments
    assert environment["XLA_DISABLE_FUNCTIONALIZATION"] == "1"


def test_no_placeholder_satisfies_an_extra():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert not any("neuron" in line for line in project["dependencies"])
    for lines in project["optional-dependencies"].values():
        for line in lines:
            assert not list(Requirement(line).specifier.filter(["1.0", "1.0.post1"]))


def test_planning_loads_neither_torch_nor_an_sdk():
    script = """
import sys
from engine.contract import Config, Host
from engine_neuron import engine_platform

platform = engine_platform()
probe = platform.probe_simulation(Host(packages={"torch": "2.9.1", "torch-xla": "2.9.0"}))
config = Config(max_model_len=64, max_num_seqs=1, max_num_batched_tokens=64, simulate=True)
platform.capabilities(probe, None, config)
assert not [name for name in sys.modules if "torch" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
