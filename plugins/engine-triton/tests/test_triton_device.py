"""The GPU's bookkeeping, against stand-ins for `torch.cuda`. No GPU is involved."""

import threading
from subprocess import CalledProcessError
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch
import triton

from engine import sdk
from engine.contract import (
    Bucket,
    CachePlan,
    Device,
    EngineError,
    LayerSpec,
    RecurrenceSpec,
)
from engine_triton._device import Gpu
from engine_triton._graphs import DeviceGraphs, RerunGraph
from engine_triton._worker import GpuWorker

GIB = 1 << 30
LAYER = LayerSpec(heads=1, kv_heads=1, head_size=64, scale=1.0)


def gpu(buckets=(), dtype="float16", probed="", states=()):
    return Gpu(
        SimpleNamespace(
            dtype=dtype,
            device_index=0,
            world_size=1,
            memory_utilization=0.75,
            model=SimpleNamespace(layers=(LAYER,), states=states, input_size=None),
            probe=SimpleNamespace(devices=(Device(name="", architecture=probed),)),
            capabilities=SimpleNamespace(buckets=buckets, block_size=16),
            max_model_len=64,
            max_num_batched_tokens=2048,
        )
    )


@pytest.fixture
def cuda(monkeypatch):
    fake = MagicMock(spec=torch.cuda)
    fake.is_available.return_value, fake.device_count.return_value = True, 1
    fake.get_device_properties.return_value = SimpleNamespace(major=7, minor=5, is_integrated=0)
    monkeypatch.setattr(torch, "cuda", fake)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(triton.runtime, "driver", Mock())
    return fake


@pytest.mark.parametrize(
    ("others", "buckets", "expected"),
    [(0, 0, 42), (10, 0, 42), (30, 0, 31.75), (0, 56, 40), (63, 0, 0)],
)
def test_the_cache_gets_what_weights_a_step_and_graphs_leave(cuda, others, buckets, expected):
    # Of 80 GiB, 60 may be used. The weights take 16, and the largest step 2.
    cuda.mem_get_info.side_effect = [((free - others) * GIB, 80 * GIB) for free in (80, 64)]
    cuda.memory_reserved.return_value = cuda.max_memory_reserved.return_value = 16 * GIB

    def largest_step():
        cuda.max_memory_reserved.return_value = 18 * GIB

    device = gpu(buckets=(SimpleNamespace(tokens=1024),) * buckets)
    device.select()
    assert device.cache_bytes(1, largest_step) == expected * GIB


def test_graphs_get_memory_for_copies_of_recurrent_state(cuda):
    cuda.mem_get_info.return_value = 80 * GIB, 80 * GIB
    cuda.memory_reserved.return_value = cuda.max_memory_reserved.return_value = 0
    state = RecurrenceSpec(
        kind="selective_scan", heads=64, key_heads=8, key_size=128, value_size=128
    )
    buckets = (Bucket(sequences=256, query_len=1, context_len=9, logit_rows=256),)
    without, recurrent = (gpu(buckets, states=states) for states in ((), (state, state)))
    without.select()
    recurrent.select()
    assert without.cache_bytes(1, Mock()) - recurrent.cache_bytes(1, Mock()) == 3 * GIB


def test_only_the_results_thread_waits_for_the_device(cuda):
    finished = threading.Event()
    cuda.Event.return_value.synchronize = finished.wait
    device, tokens = gpu(), torch.tensor([1, 2])
    future = device.download({"token_ids": tokens}, dict)
    pending = not future.done()
    finished.set()
    result = future.result(60)
    tokens.zero_()  # As when the pinned buffer is reused.
    assert pending
    assert result["token_ids"].tolist() == [1, 2]


def test_a_torch_that_finds_no_gpu(cuda):
    cuda.is_available.return_value = False
    with pytest.raises(EngineError, match=r"can use 0 GPUs.*engine doctor"):
        gpu().select()


@pytest.mark.parametrize(
    "error", [RuntimeError("Failed to find C compiler."), CalledProcessError(1, "gcc")]
)
def test_a_host_where_triton_cannot_build(cuda, error):
    triton.runtime.driver.active.get_current_target.side_effect = error
    with pytest.raises(EngineError, match="apt install gcc python3-dev"):
        gpu().select()


def test_a_host_where_triton_finds_no_libcuda(cuda, monkeypatch):
    nvidia = pytest.importorskip("triton.backends.nvidia.driver")
    monkeypatch.setattr(nvidia.subprocess, "check_output", lambda command: b"")
    for name in ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    triton.runtime.driver.active.get_current_target = nvidia.libcuda_dirs.__wrapped__
    with pytest.raises(EngineError, match=r"libcuda\.so\.1.*TRITON_LIBCUDA_PATH"):
        gpu().select()


def test_bfloat16_is_refused_before_ampere(cuda):
    with pytest.raises(EngineError, match=r"sm_75.*--dtype float16"):
        gpu(dtype="bfloat16").select()


def test_gpus_that_the_probe_left_out_are_skipped(cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    found = [("gfx906", 0), ("gfx942", 1), ("gfx942:sramecc+:xnack-", 0)]
    cuda.device_count.return_value = len(found)
    cuda.get_device_properties = lambda index: SimpleNamespace(
        gcnArchName=found[index][0], is_integrated=found[index][1]
    )
    device = gpu(probed="gfx942")
    assert (device.torch_device.index, device.architecture) == (2, "gfx942")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), RuntimeError("HIP error: out of memory")]
)
def test_running_out_of_memory_names_the_fix(error):
    device, attention = sdk.TorchDevice(gpu().config), Mock(block_bytes=lambda layer: 1)
    device.cache_bytes = Mock(return_value=0)
    worker = GpuWorker(device, attention, Mock())
    with pytest.raises(EngineError, match="--tensor-parallel-size"):
        worker.load(Mock(build_step=Mock(side_effect=error)))
    worker.load(SimpleNamespace(build_step=Mock(), spec=device.config.model))
    attention.allocate.side_effect = error
    with pytest.raises(EngineError, match="--gpu-memory-utilization"):
        worker.allocate(CachePlan(num_blocks=2))


def test_a_kernel_that_does_not_fit_is_refused():
    worker = GpuWorker(sdk.TorchDevice(gpu().config), Mock(), Mock())
    error = triton.OutOfResources(73728, 65536, "shared memory")
    with pytest.raises(EngineError, match=r"73728 of shared memory.*has 65536"):
        worker.load(Mock(build_step=Mock(side_effect=error)))


def test_no_collective_is_still_watched_when_capture_starts(cuda, monkeypatch):
    watched, group = [], Mock(spec=torch.distributed.ProcessGroup)
    group._wait_for_pending_works.side_effect = watched.clear
    monkeypatch.setattr(torch.distributed.distributed_c10d._world, "default_pg", group)
    at_start = []
    cuda.graph.return_value.__enter__.side_effect = lambda: at_start.append(len(watched))
    DeviceGraphs().new_graph().capture(lambda: watched.append("all_reduce"))
    assert at_start == [0]


def test_graphs_read_new_inputs_and_share_their_result(tmp_path):
    compiler, results = sdk.GraphCompiler(RerunGraph), []
    for size in (4, 2):
        bucket = Bucket(sequences=size, query_len=1, context_len=8, logit_rows=size)
        example = (torch.zeros(size, 3), {"host": 1})
        replay = compiler.compile(lambda x, meta: x + meta["host"], example, bucket, tmp_path)
        results.append(replay(torch.full((size, 3), 5.0), {"host": 100}))
        assert results[-1].tolist() == [[6.0] * 3] * size
    assert results[0].data_ptr() == results[1].data_ptr()
