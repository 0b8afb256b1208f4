"""`ReferenceAttention` on contexts that it takes a tile at a time."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine import sdk
from engine.contract import Batch, LayerSpec

BLOCK = 16


def attend(layer, pasts, news, dtype="float32"):
    """Returns a call that attends, over a cache that holds NaN wherever nothing was written."""
    capabilities = SimpleNamespace(block_size=BLOCK)
    model = SimpleNamespace(layers=(layer,), output_size=None)
    device = sdk.TorchDevice(SimpleNamespace(dtype=dtype, capabilities=capabilities, model=model))
    attention, rng = sdk.ReferenceAttention(device), np.random.default_rng(0)
    pasts, ends = np.int32(pasts), np.int32(pasts) + np.int32(news)
    width = -(-ends.max() // BLOCK)
    tables = 1 + rng.permutation(len(pasts) * width).astype(np.int32).reshape(-1, width)
    cache = attention.allocate(layer, tables.size + 1)
    for part in cache:
        part.fill_(torch.nan)
        for table, past in zip(tables, pasts, strict=True):
            slots = (table[:, None] * BLOCK + np.arange(BLOCK)).ravel()[:past]
            part.flatten(0, 1)[slots] = noise(rng, past, *part.shape[2:]).to(part.dtype)
    query_start = np.cumsum([0, *news], dtype=np.int32)
    batch = Batch(
        token_ids=np.zeros(sum(news), np.int32),
        positions=np.concatenate(list(map(np.arange, pasts, ends)), dtype=np.int32),
        query_start=query_start,
        past_lens=pasts,
        block_tables=tables,
        logit_rows=query_start[1:] - 1,
    )
    heads = layer.heads, layer.kv_heads, layer.kv_heads
    qkv = [noise(rng, sum(news), count, layer.head_size).to(device.dtype) for count in heads]
    return lambda: attention.attend(layer, *qkv, cache, attention.plan(batch, None)).float()


def noise(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("window", [None, 5, 40, 100])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 6e-2)]
)
def test_tiles_give_what_one_call_does(monkeypatch, window, softcap, dtype, tolerance):
    layer = LayerSpec(heads=6, kv_heads=2, head_size=8, scale=0.4, window=window, softcap=softcap)
    call = attend(layer, [0, 130, 130, 201, 3, 64], [70, 9, 9, 1, 1, 100], dtype)
    expected = call()
    monkeypatch.setattr("engine.sdk._attention._MAX_UNTILED_DECODE", 20)
    monkeypatch.setattr("engine.sdk._attention._MAX_UNTILED_PREFILL", 20)
    monkeypatch.setattr("engine.sdk._tiled_attention._TILE", 32)
    torch.testing.assert_close(call(), expected, atol=tolerance, rtol=0)


class LargestNewTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = not function.is_view and not function._schema.is_mutable
        if is_new and isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("new", [1, 32])
def test_memory_does_not_grow_with_the_context(new, softcap):
    def peak(past):
        layer = LayerSpec(heads=2, kv_heads=1, head_size=8, scale=1, softcap=softcap)
        call = attend(layer, [past], [new])
        with LargestNewTensor() as largest:
            call()
        tracemalloc.start()
        call()
        in_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return largest.nbytes + in_numpy

    assert peak(40_000) < 1.2 * peak(10_000)
