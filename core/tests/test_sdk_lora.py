"""What the kit cannot see of the sdk's LoRA op."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import EngineError, LoraMatrices, LoraSpec


def ops_of(dtype, device="cpu", max_loras=2, max_rank=4):
    class Device(sdk.TorchDevice):
        torch_device = torch.device(device)

    model = SimpleNamespace(lora=LoraSpec(max_loras=max_loras, max_rank=max_rank))
    return sdk.TorchOps(Device(SimpleNamespace(dtype=dtype, model=model)))


def adapter(value):
    return {"up": [LoraMatrices(a=np.ones((1, 3), "f"), b=np.full((2, 1), value, "f"))]}


def test_the_op_reads_no_value_on_the_host():
    """Tensors on `meta` have none, so what runs on them can be captured."""
    ops = ops_of("bfloat16", "meta", max_loras=8, max_rank=64)
    target = ops.lora_target("qkv", 4096, [4096, 1024, 1024])
    x, y = (torch.empty(8192, n, dtype=torch.bfloat16, device="meta") for n in (4096, 6144))
    assert ops.add_lora(y, x, target, torch.empty(8192, dtype=torch.int32, device="meta")) is y


def test_an_adapter_that_overflows_spoils_only_its_own_rows():
    ops = ops_of("float16")
    target = ops.lora_target("up", 3, [2])
    addresses = target.a.data_ptr(), target.b.data_ptr()
    ops.load_lora(1, adapter(1e6))
    ops.load_lora(2, adapter(2))
    x, y = torch.ones(3, 3).half(), torch.ones(3, 2).half()
    found = ops.add_lora(y, x, target, torch.tensor([0, 1, 2], dtype=torch.int32))
    np.testing.assert_array_equal(found[:, 0], [1, np.nan, 7])
    assert (target.a.data_ptr(), target.b.data_ptr()) == addresses


def test_a_target_goes_with_its_model_and_an_unknown_one_is_refused():
    ops = ops_of("float32")
    target = weakref.ref(ops.lora_target("up", 3, [2]))
    assert target() is None
    with pytest.raises(EngineError, match="changes up, which is no LoRA target"):
        ops.load_lora(1, adapter(1))
