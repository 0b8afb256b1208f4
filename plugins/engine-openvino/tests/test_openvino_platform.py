"""The probe, what is refused, and what importing the plugin does to a process.

No GPU is involved: the tests of that device give it a stand-in for OpenVINO's core.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import engine_openvino
from engine import sdk
from engine.contract import EngineError, Feature, Host, LayerSpec, Status, Unsupported
from engine_openvino._compiler import CompiledStep
from engine_openvino._device import Device
from engine_openvino._openvino import ov

GRAVITON_2 = "Features\t: fp asimd fphp asimdhp asimddp"
GRAVITON_3 = f"{GRAVITON_2} sve i8mm bf16"
# An audit hook stops each attempt before it leaves the process, also in a thread. A child process
# would escape it, so starting one is stopped too.
WATCHED = """
import json, os, sys, threading
attempts = []
def block(event, args):
    if event.startswith(("socket.", "urllib.", "subprocess.", "os.fork", "os.exec", "os.system",
                         "os.posix_spawn")):
        attempts.append(event)
        raise OSError("blocked")
sys.addaudithook(block)
{code}
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join(1)
print(json.dumps([attempts, os.environ.get("CI")]))
"""
LIGHT = """
import sys
from engine.contract import Config, Host, ModelSpec
from engine_openvino import engine_platform
platform = engine_platform()
platform.capabilities(
    platform.probe(Host(packages={"openvino": "2026.5.1", "torch": "2.13.0"})),
    ModelSpec(architecture="Tiny", vocab_size=8, hidden_size=8, layers=()),
    Config(max_model_len=8, max_num_seqs=1, max_num_batched_tokens=8, options={"device": "CPU"}),
)
print([name for name in ("torch", "openvino") if name in sys.modules])
"""


def python(code, **environment):
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=inherited | environment))


@pytest.mark.parametrize("environment", [{}, {"CI": "false"}])
def test_loading_openvino_sends_and_writes_nothing(environment, tmp_path):
    code = WATCHED.format(code="from engine_openvino._openvino import ov; ov.Core()")
    assert python(code, HOME=str(tmp_path), **environment) == [[], environment.get("CI")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "event"), [("socket.socket", "socket.__new__"), ("os.fork", "os.fork")]
)
def test_the_watch_catches_an_attempt_from_a_thread(call, event):
    code = WATCHED.format(code=f"import socket; threading.Thread(target={call}).start()")
    assert python(code) == [[event], None]


def test_only_one_module_imports_openvino():
    package = Path(engine_openvino.__file__).parent
    statement = re.compile(r"^\s*(import|from) openvino\b", re.MULTILINE)
    importers = [path.name for path in package.glob("*.py") if statement.search(path.read_text())]
    assert importers == ["_openvino.py"]


def test_probe_and_capabilities_load_no_sdk():
    assert python(LIGHT) == []


def test_probe_ranks_above_cpu_and_below_accelerators(configure):
    probe = configure().probe
    assert (probe.status, probe.priority) == (Status.READY, 10)


def test_arm_without_sve_is_left_to_other_platforms(platform, host, tmp_path):
    (libraries := tmp_path / "site/openvino/libs").mkdir(parents=True)
    (libraries / "libopenvino_arm_cpu_plugin.so").touch()
    for cpuinfo, python_path in (GRAVITON_2, ()), ("", (tmp_path / "site",)):
        probe = platform.probe(host(cpuinfo, python_path=python_path))
        assert probe.status is Status.ABSENT
        assert "needs SVE" in probe.reason
        assert "--platform cpu" in probe.remedy


def test_arm_with_sve_runs_only_if_named_and_only_in_float32(configure):
    config = configure(cpuinfo=GRAVITON_3)
    offered = config.capabilities
    assert config.probe.status is Status.READY
    assert config.probe.priority < 0
    assert offered.dtypes == offered.kv_cache_dtypes == ("float32",)
    assert (offered.quantizations, offered.packed) == ((), ())


def test_probe_lists_the_intel_gpus_that_can_be_opened(platform, host):
    described = host("flags\t: avx2")
    cards = [("8086", "a7a0"), ("8086", "56a0"), ("10de", "2684"), ("8086", "e20b")]
    (nodes := described.root / "dev/dri").mkdir(parents=True)
    for slot, (vendor, model) in enumerate(cards):
        card = described.root / f"sys/bus/pci/devices/0000:0{slot}:00.0"
        (card / f"drm/renderD{128 + slot}").mkdir(parents=True)
        (card / "vendor").write_text(f"0x{vendor}\n")
        (card / "device").write_text(f"0x{model}\n")
        if model != "e20b":
            (nodes / f"renderD{128 + slot}").touch()
    names = [device.name for device in platform.probe(described).devices]
    assert names == ["CPU", "Intel GPU 8086:a7a0", "Intel GPU 8086:56a0"]


def test_enforce_eager_changes_nothing(configure):
    assert configure(enforce_eager=True).capabilities == configure().capabilities


def test_probe_names_a_missing_package(platform):
    probe = platform.probe(Host(packages={"torch": "2.13.0"}))
    assert (probe.status, probe.remedy) == (Status.UNUSABLE, "pip install openvino")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "NPU"}, "CPU, GPU or one such as GPU.1, not 'NPU'"),
        ({"device": "GPU."}, "such as GPU.1"),
        ({"device": "GPU", "cpuinfo": GRAVITON_3}, "GPU from an Arm CPU"),
        ({"world_size": 2}, "several workers"),
        ({"layers": (LayerSpec(heads=1, kv_heads=1, head_size=8, scale=1, softcap=9),)}, "cap att"),
    ],
)
def test_what_cannot_run_is_refused(settings, cause, configure):
    with pytest.raises(Unsupported, match=cause):
        configure(**settings)


def intel_gpu(name, kind, **properties):
    return {
        "FULL_DEVICE_NAME": name,
        "DEVICE_TYPE": getattr(ov.properties.device.Type, kind),
        "DEVICE_ARCHITECTURE": "GPU: vendor=0x8086 arch=v12.55.8",
        **properties,
    }


IRIS, ARC = intel_gpu("Iris Xe", "INTEGRATED"), intel_gpu("Arc A770", "DISCRETE")
GEFORCE = intel_gpu("GeForce", "DISCRETE", DEVICE_ARCHITECTURE="GPU: vendor=0x10de arch=v8.6.0")


def with_gpus(config, *gpus):
    device, numbered = Device(config), {f"GPU.{index}": gpu for index, gpu in enumerate(gpus)}
    device.core = Mock(
        available_devices=["CPU", *(["GPU"] if len(gpus) == 1 else numbered), "NPU"],
        get_property=lambda gpu, name: numbered[gpu][name],
    )
    return device


def stand_in_gpu(config, largest_tensor):
    memory = {
        "GPU_DEVICE_TOTAL_MEM_SIZE": 10_000_000,
        "GPU_MEMORY_STATISTICS": {"usm_device": 1_000_000},
        "GPU_DEVICE_MAX_ALLOC_MEM_SIZE": largest_tensor,
    }
    return with_gpus(config, IRIS, ARC | memory)


@pytest.mark.parametrize(
    ("asked", "gpus", "description"),
    [
        ("GPU", [IRIS], "GPU.0 (Iris Xe)"),
        ("GPU.0", [ARC], "GPU.0 (Arc A770)"),
        ("GPU", [IRIS, ARC], "GPU.1 (Arc A770), beside GPU.0 (Iris Xe)"),
        ("GPU.0", [IRIS, ARC], "GPU.0 (Iris Xe), beside GPU.1 (Arc A770)"),
        ("GPU", [ARC, ARC], "GPU.0 (Arc A770), beside GPU.1 (Arc A770)"),
        ("GPU.1", [ARC, ARC], "GPU.1 (Arc A770), beside GPU.0 (Arc A770)"),
        ("GPU", [IRIS, GEFORCE], "GPU.0 (Iris Xe)"),
    ],
)
def test_the_gpu_is_the_named_one_or_a_discrete_one(asked, gpus, description, configure):
    assert with_gpus(configure(device=asked), *gpus).description == description


@pytest.mark.parametrize(
    ("asked", "gpus", "message"),
    [
        ("GPU.2", [IRIS, ARC], r"named GPU.2.*: GPU.0 \(Iris Xe\), GPU.1 \(Arc A770\)"),
        ("GPU.1", [IRIS, GEFORCE], r"named GPU.1.*: GPU.0 \(Iris Xe\)\.$"),
        ("GPU", [GEFORCE], "finds no GPU.*device=CPU"),
    ],
)
def test_a_gpu_that_is_not_there_is_refused(asked, gpus, message, configure):
    with pytest.raises(EngineError, match=message):
        _ = with_gpus(configure(device=asked), *gpus).name


def test_only_the_gpu_refuses_small_heads(configure):
    layers = (LayerSpec(heads=1, kv_heads=1, head_size=8, scale=1),)
    configure(layers=layers)
    with pytest.raises(Unsupported, match=r"16 or more.* has 8.*device=CPU"):
        configure(layers=layers, device="GPU")


def test_only_the_gpu_refuses_layers_that_differ_in_query_heads(configure):
    layers = tuple(LayerSpec(heads=n, kv_heads=1, head_size=16, scale=1) for n in (1, 2))
    configure(layers=layers)
    with pytest.raises(Unsupported, match=r"number of query heads.*device=CPU"):
        configure(layers=layers, device="GPU")


def test_the_gpu_declares_nothing_that_only_the_cpu_has_run(configure):
    capabilities = configure(device="GPU").capabilities
    assert (capabilities.features, capabilities.packed) == ({Feature.OVERLAP, Feature.POOLING}, ())


def test_only_the_cpu_offers_an_int8_cache(configure):
    assert "int8" in configure().capabilities.kv_cache_dtypes
    assert "int8" not in configure(device="GPU").capabilities.kv_cache_dtypes


@pytest.mark.parametrize(("largest_tensor", "expected"), [(31_000, 10 * 8192), (10**9, 8_000_000)])
def test_each_cache_tensor_fits_one_allocation_on_the_gpu(configure, largest_tensor, expected):
    # A block of keys takes 1024 bytes in the first layer, and 3072 in the second.
    layers = tuple(LayerSpec(heads=3, kv_heads=n, head_size=16, scale=1) for n in (1, 3))
    device = stand_in_gpu(configure(layers=layers, device="GPU"), largest_tensor)
    assert device.cache_bytes(8192) == expected


def test_a_cache_past_the_gpus_largest_allocation_is_refused(configure):
    device = stand_in_gpu(configure(device="GPU"), 2047)
    with pytest.raises(EngineError, match=r"2048 bytes.* 2047 .*--kv-cache-memory-bytes"):
        device.empty(ov.Type.f32, [1, 2, 16, 16])


def test_the_cache_is_bound_by_name_also_from_a_saved_graph(platform, configure, tmp_path):
    config = configure()
    attention, layer = platform.create_attention(config), config.model.layers[0]
    q, k = np.zeros((1, 4, 16), np.float32), np.zeros((1, 2, 16), np.float32)
    cache, meta = attention.allocate(layer, 1), attention.plan(sdk.scratch_batch([1], 32), None)
    inputs, compiler = (q, k, k, cache, meta), platform.create_compiler(config)
    compiler.compile(lambda *nodes: attention.attend(layer, *nodes), inputs, None, tmp_path)
    compiled = Mock(wraps=compiler.compile(None, inputs, None, tmp_path).compiled)
    compiled.inputs = [None] * 10
    request = compiled.create_infer_request.return_value = Mock(infer=Mock(return_value=[None]))
    CompiledStep(compiled, stand_in_gpu(configure(device="GPU"), 10**9), 10)(*inputs)
    # Of a request's setters, only `set_tensor(name, ...)` takes a RemoteTensor.
    bound = [call.args for call in request.set_tensor.call_args_list]
    assert bound == [("kv_cache.3", cache.keys.tensor), ("kv_cache.4", cache.values.tensor)]
