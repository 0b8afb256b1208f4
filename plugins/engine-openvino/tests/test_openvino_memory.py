"""The estimate for `engine doctor MODEL`, against the constants that the ops really make."""

import pytest
import torch

from engine.contract import LayerSpec, MemoryEstimate, Weight, WeightSize
from engine_openvino._openvino import opset, ov
from engine_openvino._ops import GraphOps


def plain(*weights):
    return MemoryEstimate(
        device_bytes=1 << 34,
        on_host=True,
        weights=weights,
        weight_bytes=0,
        working_bytes=0,
        block_bytes=(),
        slot_bytes=0,
    )


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("role", [None, "head", "router"])
@pytest.mark.parametrize("width", [128, 48, 50])
def test_a_matrix_takes_what_is_estimated(quantization, role, width, platform, configure):
    config, shape = configure("float16", quantization=quantization), (40, width)
    weight = Weight(name="matrix", shape=shape, role=role, read=lambda: torch.ones(shape))
    (run,) = GraphOps(config).matrix(weight)
    nodes = ov.Model([opset.result(run.values)], []).get_ops()
    held = sum(node.get_byte_size() for node in nodes if node.get_type_name() == "Constant")
    size = WeightSize(shape=shape, is_matrix=True, role=role)
    estimate = platform.refine_memory_estimate(config, plain(size, size))
    assert estimate.weight_bytes == pytest.approx(2 * held, rel=0.02)


def test_an_int8_cache_counts_its_scales(platform, configure):
    layer = LayerSpec(heads=4, kv_heads=2, head_size=16, scale=1)
    config = configure(layers=(layer,), kv_cache_dtype="int8")
    codes, scales = 2 * 2 * 32 * 16, 2 * 8 * (32 + 16)
    assert platform.refine_memory_estimate(config, plain()).block_bytes == (codes + scales,)


def test_a_gpu_is_not_judged_by_the_hosts_memory(platform, configure):
    estimate = platform.refine_memory_estimate(configure(device="GPU"), plain())
    assert (estimate.on_host, estimate.device_bytes) == (False, None)
