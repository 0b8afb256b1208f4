"""Dynamic quantization and bfloat16: what each kind of CPU is told, and what this one then does."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.contract import EngineError, Feature, Unsupported, Weight
from engine_openvino._device import Device

ZEN_3 = "flags\t: avx2 f16c"
ALDER_LAKE = f"{ZEN_3} avx_vnni"
ICE_LAKE = f"{ZEN_3} avx512f avx512_vnni"
ZEN_4 = f"{ICE_LAKE} avx512_bf16"
SAPPHIRE_RAPIDS = f"{ZEN_4} amx_bf16 amx_int8"


@pytest.mark.parametrize(
    ("cpuinfo", "dtype", "settings", "activations", "group"),
    [
        (ZEN_3, "float16", {"quantization": "int8"}, "f32", 0),
        (ALDER_LAKE, "float16", {"quantization": "int8"}, "f32", 32),
        (ICE_LAKE, "float16", {"quantization": "int4"}, "f32", 32),
        (ICE_LAKE, "float16", {}, "f32", 0),
        (ICE_LAKE, "float32", {"quantization": "int8"}, "f32", 0),
        (ICE_LAKE, "float16", {"quantization": "int8", "device": "GPU"}, "f16", 0),
        (ZEN_4, "bfloat16", {"quantization": "int8"}, "bf16", 32),
        (SAPPHIRE_RAPIDS, "float16", {"quantization": "int8"}, "f32", 32),
        (SAPPHIRE_RAPIDS, "bfloat16", {"quantization": "int8"}, "bf16", 0),
    ],
)
def test_what_openvino_is_told_is_logged(cpuinfo, dtype, settings, activations, group, configure):
    device = Device(configure(dtype, cpuinfo=cpuinfo, **settings))
    assert device.properties["INFERENCE_PRECISION_HINT"] == activations
    assert device.properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] == str(group)
    assert f"activations {activations}" in device.precision
    assert ("to int8 in groups of 32" if group else "no dynamic quantization") in device.precision


@pytest.mark.parametrize(
    ("cpuinfo", "offered"), [(ICE_LAKE, False), (ZEN_4, True), (SAPPHIRE_RAPIDS, True)]
)
def test_bfloat16_is_offered_where_the_cpu_has_it(cpuinfo, offered, configure):
    dtypes = configure(cpuinfo=cpuinfo).capabilities.dtypes
    assert (dtypes[0], "bfloat16" in dtypes) == ("float16", offered)


def test_bfloat16_goes_with_nothing_that_needs_float32(platform, configure):
    config = configure("bfloat16", cpuinfo=ZEN_4)
    capabilities = config.capabilities
    assert capabilities.kv_cache_dtypes == ("bfloat16", "int8")
    assert not capabilities.features & {Feature.PRIMITIVES, Feature.EXPERTS, Feature.CAUSAL_CONV}
    mixture = replace(config.model, requires=frozenset({Feature.EXPERTS}))
    with pytest.raises(Unsupported, match="Drop --dtype bfloat16"):
        platform.capabilities(config.probe, mixture, config)
    # Core then offers it without images, so it must not be refused.
    sees = replace(mixture, requires=frozenset({Feature.INPUT_EMBEDDINGS, Feature.PRIMITIVES}))
    assert platform.capabilities(config.probe, sees, config) == capabilities


def test_bfloat16_never_becomes_float32(configure, compiled):
    if "bfloat16" in configure().capabilities.dtypes:
        pytest.skip("this CPU has bfloat16")
    config = configure("bfloat16", cpuinfo=ZEN_4)
    with pytest.raises(EngineError, match="Drop --dtype bfloat16"):
        compiled(config, lambda ops, x: ops.add(x, x), np.zeros((1, 4), np.float32))


def product(config, compiled, matrix, x):
    weight = Weight(name="matrix", shape=matrix.shape, read=lambda: torch.from_numpy(matrix))
    return compiled(config, lambda ops, x: ops.linear(x, ops.matrix(weight), None), x)(x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_kernel_rounds_activations_if_the_log_says_so(dtype, quantization, configure, compiled):
    config = configure(dtype, quantization=quantization)
    # At 8 bits a 1 is lost beside a 1024 in its group of 32, and the next group keeps its own.
    x = np.zeros((9, 128), np.float32)
    x[:, [0, 31, 32]] = 1024, 1, 1
    matrix = np.eye(128, dtype=np.float32)
    is_rounded = "no dynamic quantization" not in Device(config).precision
    for rows in (1, 9):
        result = product(config, compiled, matrix, x[:rows])
        np.testing.assert_allclose(result[:, 31:33], [[not is_rounded, 1]] * rows, atol=0.01)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.015), ("int4", 0.12)])
@pytest.mark.parametrize("width", [8, 48, 50, 96, 576])
def test_widths_need_not_be_whole_groups(dtype, quantization, most, width, configure, compiled):
    rng = np.random.default_rng(width)
    matrix, x = (rng.standard_normal((rows, width), np.float32) for rows in (70, 9))
    result = product(configure(dtype, quantization=quantization), compiled, matrix, x)
    assert np.linalg.norm(result - x @ matrix.T) < most * np.linalg.norm(result)
