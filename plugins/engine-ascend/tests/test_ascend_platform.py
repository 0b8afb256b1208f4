import sys
from types import SimpleNamespace

import pytest

from engine.contract import EngineError, Feature, Unsupported
from engine_ascend._device import NpuDevice
from engine_ascend._platform import AscendPlatform


def test_ranks_on_hardware_use_hccl_and_keep_the_devices_they_were_given(configure):
    found = configure(simulate=False, world_size=2).capabilities
    assert found.environments == ()
    assert (found.collective_backend, found.ray_resource) == ("hccl", "NPU")


def test_simulated_ranks_need_no_npu(configure):
    found = configure(world_size=2).capabilities
    assert (found.collective_backend, found.ray_resource) == ("gloo", None)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"graphs": False}, []),
        ({"graphs": True, "enforce_eager": True}, []),
        ({"graphs": True, "max_num_seqs": 11}, [1, 2, 4, 8, 11]),
        ({"graphs": True, "max_num_batched_tokens": 3}, [1, 2, 3]),
    ],
)
def test_graph_sizes(configure, settings, sizes):
    assert [bucket.tokens for bucket in configure(**settings).capabilities.buckets] == sizes


@pytest.mark.parametrize(
    ("layer", "settings", "cause"),
    [
        ({"head_size": 64}, {}, "heads of size 64"),
        ({"window": 100}, {}, "a window of 100"),
        ({"softcap": 30.0}, {}, "soft-capped"),
        ({"sinks": True}, {}, "attention sinks"),
        ({"bidirectional": True}, {}, "bidirectional"),
        ({"heads": 130}, {}, "64 heads for each"),
        ({}, {"dtype": "float32"}, "float32"),
        ({}, {"max_model_len": 300_000}, "262144"),
        ({}, {"requires": [Feature.TORCH_MODULES]}, "transformers' own code"),
    ],
)
def test_graphs_that_cannot_be_captured_are_refused(configure, layer, settings, cause):
    assert not configure({}, layer, **settings).capabilities.buckets
    with pytest.raises(Unsupported, match=f"{cause}.*Drop --platform-option graphs=true"):
        configure({}, layer, graphs=True, **settings)


@pytest.mark.parametrize(
    ("name", "bad", "good"), [("ASCEND_LAUNCH_BLOCKING", "1", "0"), ("TASK_QUEUE_ENABLE", "2", "1")]
)
def test_a_variable_that_breaks_graphs_is_refused_before_loading(
    configure, monkeypatch, name, bad, good
):
    monkeypatch.setenv(name, good)
    NpuDevice(configure(graphs=True)).select()
    monkeypatch.setenv(name, bad)
    NpuDevice(configure(graphs=True, enforce_eager=True)).select()
    with pytest.raises(Unsupported, match=f"{name}={bad}. Unset it, or drop"):
        AscendPlatform().create_worker(configure(graphs=True)).load(None)


@pytest.mark.parametrize(("graphs", "count"), [(False, 3), (True, 2)])
def test_each_declared_dtype_is_taken(configure, graphs, count):
    declared = configure(graphs=graphs).capabilities.dtypes
    assert len(declared) == count
    for dtype in declared:
        assert bool(configure(graphs=graphs, dtype=dtype).capabilities.buckets) == graphs


def test_a_window_that_covers_the_context_is_no_obstacle(configure):
    assert configure({"window": 512}, graphs=True).capabilities.buckets


def test_without_torch_npu_the_worker_is_made_and_says_what_is_missing(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    worker = AscendPlatform().create_worker(configure(simulate=False))
    with pytest.raises(EngineError, match=r"torch-npu did not load.*set_env\.sh"):
        worker.load(None)
    worker.close()


def test_the_cache_gets_what_weights_runtime_and_activations_leave(configure, monkeypatch):
    memory = {"peak": 999, "free": 700}
    npu = SimpleNamespace(
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda: memory.update(peak=250),
        max_memory_reserved=lambda: memory["peak"],
        memory_reserved=lambda: 250,
        mem_get_info=lambda: (memory["free"], 1000),
    )
    monkeypatch.setattr(NpuDevice, "npu", npu)
    device = NpuDevice(configure(simulate=False, memory_utilization=0.9))

    def step():
        memory.update(peak=memory["peak"] + 80, free=690)

    assert device.cache_bytes(1, step) == 900 - 310 - 80


@pytest.mark.parametrize(
    ("code", "blamed", "spared"), [(500001, "numpy 2", "npu-smi"), (507033, "npu-smi", "numpy")]
)
def test_cann_is_told_from_the_card_when_a_device_does_not_open(configure, code, blamed, spared):
    def set_device(index):
        raise RuntimeError(f"NPU function error, error code is {code}")

    device = NpuDevice(configure(simulate=False))
    device._vendor = SimpleNamespace(set_device=set_device), None
    with pytest.raises(EngineError, match=blamed) as caught:
        device.select()
    assert spared not in str(caught.value)
