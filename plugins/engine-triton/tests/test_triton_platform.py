"""What the rocm and cuda platforms declare, and what they refuse."""

import subprocess
import sys

import pytest

from engine import sdk
from engine.contract import (
    Config,
    ConvSpec,
    Feature,
    Host,
    LayerSpec,
    ModelSpec,
    Status,
    Unsupported,
)
from engine_cuda import CudaPlatform
from engine_rocm import RocmPlatform

HOST = Host(packages={"torch": "2.13.0", "triton": "3.7.1", "numpy": "2.4.6"})
LAYER = {"heads": 8, "kv_heads": 2, "head_size": 64, "scale": 0.125}


@pytest.fixture(params=[RocmPlatform, CudaPlatform])
def platform(request):
    return request.param()


def capabilities(platform, layer=(), model=(), **settings):
    layers = (LayerSpec(**LAYER | dict(layer)),)
    spec = ModelSpec(architecture="Some", vocab_size=9, hidden_size=8, layers=layers, **dict(model))
    limits = {"max_model_len": 999, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
    return platform.capabilities(platform.probe_simulation(HOST), spec, Config(**limits | settings))


def test_importing_loads_neither_torch_nor_triton():
    code = "import sys, engine_rocm, engine_cuda; print({'torch', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("packages", "reason"),
    [
        ({"torch": "2.13.0"}, "triton is not installed"),
        ({"triton": "3.7.1"}, "torch is not installed"),
        ({**HOST.packages, "triton": "3.6.0"}, "Triton 3.6.0 fails on numpy 2.4.6"),
    ],
)
def test_a_simulation_says_what_to_install(platform, packages, reason):
    probe = platform.probe_simulation(Host(packages=packages))
    assert probe.status is Status.UNUSABLE
    assert reason in probe.reason
    assert probe.remedy.startswith("pip install")


def test_the_triton_of_rocms_torch_can_simulate(platform):
    packages = {"torch": "2.11.0+rocm7.2", "triton-rocm": "3.6.0+git1", "numpy": "2.3.1"}
    assert len(platform.probe_simulation(Host(packages=packages)).devices) == 2


@pytest.mark.parametrize(
    ("stored", "chosen"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("float32", "bfloat16")],
)
def test_the_automatic_precision(platform, stored, chosen):
    assert capabilities(platform, model={"stored_dtype": stored}).dtypes[0] == chosen


@pytest.mark.parametrize(
    ("max_num_seqs", "sizes"),
    [(1, [1]), (8, [1, 2, 4, 8]), (19, [1, 2, 4, 8, 16, 19])],
)
def test_graphs_cover_every_decode_batch(platform, max_num_seqs, sizes):
    declared = capabilities(platform, max_num_seqs=max_num_seqs).buckets
    buckets = [bucket for bucket in declared if bucket.total_tokens is None]
    assert [bucket.sequences for bucket in buckets] == sizes
    assert {(bucket.query_len, bucket.context_len) for bucket in buckets} == {(1, 999)}


@pytest.mark.parametrize(
    ("query_lens", "settings", "shape"),
    [
        ([1] * 9, {}, (1, 16)),
        ([1] * 200, {}, (1, 208)),
        ([4], {}, (8, 8)),
        ([1] * 200 + [300], {}, (512, 512)),
        ([999, 25], {}, (999, 1024)),
        ([999, 26], {}, None),
        ([70], {"max_num_batched_tokens": 70}, (70, 70)),
    ],
)
def test_a_step_takes_the_graph_for_its_tokens(platform, query_lens, settings, shape):
    buckets = capabilities(platform, **settings).buckets
    bucket = sdk.smallest_bucket(buckets, sdk.scratch_batch(query_lens, 16))
    assert (bucket and (bucket.query_len, bucket.tokens)) == shape


def test_recurrent_layers_get_graphs_for_decoding_alone(platform):
    states = (ConvSpec(channels=8, kernel_size=4),)
    assert {b.query_len for b in capabilities(platform, model={"states": states}).buckets} == {1}


@pytest.mark.parametrize(
    ("architecture", "ranks", "kept"),
    [("gfx942", 2, "1"), ("gfx950", 8, "1"), ("gfx942", 1, None), ("gfx1100", 2, None)],
)
def test_rccl_gets_the_variable_that_it_needs(architecture, ranks, kept):
    platform = RocmPlatform()
    platform._simulated_architecture = architecture
    environments = capabilities(platform, world_size=ranks).environments
    assert [each.get("HSA_NO_SCRATCH_RECLAIM") for each in environments] == [kept] * ranks


def test_no_graphs_when_eager_or_for_foreign_code(platform):
    assert not capabilities(platform, enforce_eager=True).buckets
    assert not capabilities(platform, model={"requires": {Feature.TORCH_MODULES}}).buckets


@pytest.mark.parametrize(
    ("simulate", "interpret", "backend", "resource"),
    [(False, "0", "nccl", "GPU"), (True, "1", "gloo", None)],
)
def test_each_rank_gets_its_environment(platform, simulate, interpret, backend, resource):
    declared = capabilities(platform, simulate=simulate, world_size=2)
    assert [each["TRITON_INTERPRET"] for each in declared.environments] == [interpret] * 2
    assert (declared.collective_backend, declared.ray_resource) == (backend, resource)


def test_the_heads_of_gemma_4_and_deepseek_are_taken(platform):
    assert capabilities(platform, {"head_size": 512}).buckets
    latent = {"heads": 128, "kv_heads": 1, "head_size": 576, "latent_size": 512}
    assert capabilities(platform, latent).buckets


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        ({"head_size": 576}, "head size of 576"),
        ({"head_size": 640, "latent_size": 512}, "128 rope channels"),
        ({"heads": 71, "kv_heads": 1}, "71 query heads"),
    ],
)
def test_a_shape_without_a_kernel_is_refused(platform, layer, named):
    with pytest.raises(Unsupported, match=named):
        capabilities(platform, layer)
