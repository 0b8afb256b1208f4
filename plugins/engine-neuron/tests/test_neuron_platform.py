import os
import shlex
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from engine import sdk
from engine.contract import EngineError, LayerSpec, MemoryEstimate, Unsupported
from engine_neuron._flags import compiler_flags

XLA = {"torch-neuronx": "2.9.0.2.15.32035", "torch-xla": "2.9.0"}
LITE = {"libtorch-neuronx-lite": "2.11.0.1.0.1284"}
FLAGS, OF_XLA = "NEURON_CC_FLAGS", "--model-type=transformer --enable-saturate-infinity"
LLAMA_8B_ON_2, LLAMA_70B_ON_32, TWELVE_HEADS = (
    (LayerSpec(heads=heads, kv_heads=kv_heads, head_size=128, scale=1),)
    for heads, kv_heads in ((16, 4), (2, 1), (12, 2))
)


def shapes(config):
    return [(b.context_len, b.sequences, b.query_len) for b in config.capabilities.buckets]


def test_automatic_buckets_narrow_as_the_context_grows(configure):
    assert shapes(configure("inf2", XLA, LLAMA_8B_ON_2, max_model_len=8192)) == [
        *[(1024, 1, 128), (1024, 1, 512), (1024, 1, 1), (1024, 8, 1), (1024, 32, 1)],
        *[(8192, 1, 512), (8192, 1, 1), (8192, 8, 1)],
    ]


@pytest.mark.parametrize(
    ("layers", "chunks"),
    [
        (LLAMA_8B_ON_2, [512, 128, 32]),
        (LLAMA_70B_ON_32, [512, 512, 256]),
        (TWELVE_HEADS, [512, 128, 32]),
    ],
)
def test_a_rank_with_fewer_heads_takes_longer_chunks(configure, layers, chunks):
    found = shapes(configure("inf2", XLA, layers, max_model_len=131072))
    assert [size for context, _, size in found if context > 1024 and size > 1] == chunks
    assert found[-1] == (131072, 1, 1)


def test_a_short_prompt_takes_a_short_graph_at_the_longest_context(configure):
    buckets = configure("inf2", XLA, LLAMA_8B_ON_2, max_model_len=131072).capabilities.buckets
    taken = sdk.smallest_bucket(buckets, sdk.scratch_batch([20], 32))
    assert (taken.query_len, taken.context_len) == (128, 1024)


@pytest.mark.parametrize("chip", ["inf2", None])
@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"max_model_len": 1 << 23}, "--max-model-len"),
        ({"options": {"batch_buckets": "2048"}}, "--platform-option batch_buckets"),
    ],
)
def test_a_step_that_outgrows_a_core_is_refused(configure, chip, settings, remedy):
    limits = {"max_model_len": 8192, "max_num_seqs": 2048}
    with pytest.raises(Unsupported, match=rf"GiB .* NeuronCore has 16\. Lower .*{remedy}\.$"):
        configure(chip, XLA, LLAMA_8B_ON_2, **limits | settings)


def test_the_whole_context_is_not_refused_for_sizes_that_suit_the_default(configure):
    options = {"token_buckets": "2048", "batch_buckets": "256"}
    config = configure("inf2", XLA, LLAMA_8B_ON_2, max_model_len=131072, options=options)
    assert config.capabilities.default_max_model_len == 8192


def test_a_context_bucket_that_was_asked_for_raises_the_default_context(configure):
    options = {"context_buckets": "4096,32768"}
    config = configure("inf2", XLA, LLAMA_8B_ON_2, max_model_len=131072, options=options)
    assert config.capabilities.default_max_model_len == 32768


@pytest.mark.parametrize(("longest", "chunk"), [(8192, 128), (131072, 8)])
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


def test_enforce_eager_changes_nothing_since_no_graph_is_optional(configure):
    assert configure(enforce_eager=True).capabilities == configure().capabilities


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
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O2")
    assert len(found | {platform.create_compiler(configs[0]).fingerprint()}) == 4


@pytest.mark.parametrize(
    ("chip", "packages", "environ", "expected"),
    [
        ("inf2", XLA, {}, f"-O1 --auto-cast=none {OF_XLA}"),
        ("inf2", XLA, {"NEURON_LOGICAL_NC_CONFIG": "1"}, f"-O1 --auto-cast=none {OF_XLA}"),
        (
            "trn1",
            XLA,
            {FLAGS: "--optlevel 2 --auto-cast all"},
            f"{OF_XLA} --optlevel 2 --auto-cast all",
        ),
        ("trn2", LITE, {}, "-O1 --auto-cast=none"),
        ("trn2", LITE, {FLAGS: "-O3 --more='a b'"}, "--auto-cast=none -O3 '--more=a b'"),
        (
            "trn2",
            LITE,
            {"NEURON_LOGICAL_NC_CONFIG": "1"},
            "-O1 --auto-cast=none --logical-nc-config=1",
        ),
        (
            "trn2",
            LITE,
            {"NEURON_LOGICAL_NC_CONFIG": "1", FLAGS: "--lnc=1"},
            "-O1 --auto-cast=none --lnc=1",
        ),
    ],
)
def test_the_users_compiler_flags_win_over_the_stacks(configure, chip, packages, environ, expected):
    config = configure(chip, packages)
    assert shlex.join(compiler_flags(config.probe, config, environ)) == expected
    # Lazy XLA gets them through the variable, which the fingerprint then reads again.
    assert shlex.join(compiler_flags(config.probe, config, environ | {FLAGS: expected})) == expected


def test_compiler_flags_with_an_open_quote_are_refused(configure):
    config = configure("inf2", XLA)
    with pytest.raises(EngineError, match="NEURON_CC_FLAGS cannot be read: No closing quotation"):
        compiler_flags(config.probe, config, {FLAGS: "--more='a"})


@pytest.mark.parametrize(
    ("weights", "context", "cache"),
    [(7.5, 8192, 4.32), (7.5, 98304, 6), (11.9, 8192, 0.97), (13.4, 8192, 0.5), (15, 8192, 0)],
)
def test_the_cache_gets_its_share_of_what_weights_and_graphs_leave_or_one_request(
    platform, configure, weights, context, cache
):
    """In GiB, with the cache of Llama-3.1-8B on two Inf2 cores."""
    from engine_neuron._xla import XlaDevice

    config = configure("inf2", XLA, LLAMA_8B_ON_2, max_model_len=context)
    device = XlaDevice(config := replace(config, dtype="bfloat16"))
    device.weight_bytes = int(weights * 2**30)
    given = device.cache_bytes(2 << 20, None)
    assert given / 2**30 == pytest.approx(cache, abs=0.01)

    # Core settles the context by the estimate, so the worker must not give less than that promised.
    nothing = {"weights": (), "weight_bytes": 0, "block_bytes": (), "slot_bytes": 0}
    plain = MemoryEstimate(device_bytes=16 << 30, on_host=False, working_bytes=0, **nothing)
    estimate, budget = platform.refine_memory_estimate(config, plain), 0.9 * 2**34
    left = budget - device.weight_bytes - estimate.working_bytes
    assert estimate.cache_share == 0.3 and given >= int(min(left, 0.3 * budget))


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
            assert not list(Requirement(line).specifier.filter(["0.0.1", "1.0", "1.0.post1"]))


def test_planning_loads_neither_torch_nor_an_sdk():
    script = """
import sys
from engine.contract import Config, Host, ModelSpec
from engine_neuron import engine_platform

platform = engine_platform()
probe = platform.probe_simulation(Host(packages={"torch": "2.9.1", "torch-xla": "2.9.0"}))
config = Config(max_model_len=64, max_num_seqs=1, max_num_batched_tokens=64, simulate=True)
model = ModelSpec(architecture="Tiny", vocab_size=96, hidden_size=64, layers=())
platform.capabilities(probe, model, config)
assert not [name for name in sys.modules if "torch" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
