"""The plugin's ops and attention against the reference, and the stand-ins' own limits."""

import logging

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import Adjustment, Batch, Sampling
from engine_ascend._attention import NpuAttention, _calls
from engine_ascend._device import NpuDevice
from engine_ascend._ops import NpuOps
from engine_ascend._simulation import runtime
from engine_ascend._simulation.operators import NAMESPACE


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def batch_of(*sequences):
    """Each sequence is its past length, its new tokens and its blocks."""
    past, new, tables = zip(*sequences, strict=True)
    starts = np.cumsum([0, *new], dtype=np.int32)
    width = max(map(len, tables))
    return Batch(
        token_ids=np.zeros(starts[-1], np.int32),
        positions=np.int32([p + i for p, n, _ in sequences for i in range(n)]),
        query_start=starts,
        past_lens=np.int32(past),
        block_tables=np.int32([table + [0] * (width - len(table)) for table in tables]),
        logit_rows=starts[1:] - 1,
    )


@pytest.mark.parametrize("width", [128, 48, 896])
def test_rope(configure, width):
    device = NpuDevice(configure())
    q, k = noise(5, 6, max(width, 128)).split([4, 2], dim=1)
    arguments = q, k, noise(5, width).cos(), noise(5, width).sin()
    expected = sdk.TorchOps(device).rope(*arguments)
    torch.testing.assert_close(NpuOps(device).rope(*arguments), expected, atol=4e-3, rtol=0)


def test_an_activation_without_an_operator_is_logged_once(configure, caplog):
    device, x = NpuDevice(configure()), noise(3, 8)
    ops, expected = NpuOps(device), sdk.TorchOps(device).gated_activation(x, "gelu")
    with caplog.at_level(logging.INFO, "engine"):
        assert all(torch.equal(ops.gated_activation(x, "gelu"), expected) for _ in range(2))
    assert caplog.text.count("gelu runs in plain torch") == 1


def test_attention_with_shared_prefixes_and_layers_of_both_kinds(configure, caplog):
    device = NpuDevice(configure({}, {"head_size": 192}, {"window": 50}))
    steps = [
        batch_of((0, 260, [3, 1, 2])),
        # Nine blocks in all, in a cache of six.
        batch_of((260, 1, [3, 1, 2]), (256, 7, [3, 1, 4]), (256, 1, [3, 1, 5])),
    ]

    def run(attention):
        for layer in device.config.model.layers:
            cache = tuple(part.fill_(torch.nan) for part in attention.allocate(layer, 6))
            for batch in steps:
                q, k, v = noise(len(batch.positions), 8, layer.head_size).split([4, 2, 2], dim=1)
                yield attention.attend(layer, q, k, v, cache, attention.plan(batch, None))

    found, expected = list(run(NpuAttention(device))), list(run(sdk.ReferenceAttention(device)))
    torch.testing.assert_close(found, expected, atol=4e-3, rtol=0)
    assert "in 1 of 3 layers: the fused operator is not documented to take a window" in caplog.text


def test_a_small_cache_group_in_plain_torch_does_not_split_the_operators_calls(configure):
    config = configure({}, {"window": 50, "cache_group": 1})
    attention = NpuAttention(NpuDevice(config))
    for layer, blocks in zip(config.model.layers, (7, 3), strict=True):
        attention.allocate(layer, blocks)
    batch = batch_of((260, 1, [1, 2, 3]), (260, 1, [4, 5, 6]))
    assert len(attention.plan(batch, None).fused.calls) == 1


def test_a_call_has_at_most_4096_sequences():
    ones = np.ones(5000, np.int32)
    assert [call.tokens for call in _calls(ones, ones, 9999)] == [slice(0, 4096), slice(4096, 5000)]


def test_the_sampler_masks_tokens_although_a_shift_does_not_broadcast(configure, monkeypatch):
    def shift(left, right):
        """torch-npu gives the result the shape of the left side."""
        return torch.empty_like(left).copy_(torch.bitwise_right_shift(left, right))

    monkeypatch.setattr(torch.Tensor, "__rshift__", shift)
    only_63 = Adjustment(
        row=0,
        repeated_ids=np.int32([]),
        repetition_penalty=1.0,
        bias_ids=np.int32([]),
        bias=np.float32([]),
        allowed=np.int32([0, -(2**31), 0]),
    )
    greedy = Sampling(
        temperature=np.float32([0]),
        min_p=np.float32([0]),
        top_k=np.int32([0]),
        top_p=np.float32([1]),
        seeds=np.uint64([0]),
        forced_ids=np.int32([-1]),
        adjustments=(only_63,),
    )
    result = sdk.Sampler(sdk.TorchDevice(configure())).sample(noise(1, 96), greedy).result()
    assert result.token_ids.tolist() == [63]


def attention_arguments():
    return {
        "query": noise(5, 4, 128),
        "key": noise(3, 128, 256),
        "value": noise(3, 128, 256),
        "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu(1),
        "actual_seq_lengths": [3, 5],
        "actual_seq_lengths_kv": [3, 9],
        "block_table": torch.tensor([[1], [2]], dtype=torch.int32),
        "num_heads": 4,
        "num_key_value_heads": 2,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 128,
    }


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        ({"query": noise(5, 4, 128).float()}, "float16 or bfloat16"),
        ({"query": noise(5, 4, 64)}, "size 128"),
        ({"query": noise(5, 8, 128)[:, :4]}, "contiguous"),
        ({"input_layout": "BSH"}, "TND"),
        ({"num_heads": 2}, "num_heads"),
        ({"block_size": 7}, "block_size"),
        ({"actual_seq_lengths": [3, 2]}, "cumulative"),
        ({"actual_seq_lengths_kv": [3, 129]}, "covers each context"),
        ({"block_table": torch.tensor([[1], [2]])}, "int32"),
        ({"block_table": torch.tensor([[1], [3]]).int()}, "blocks exist"),
        ({"key": noise(1, 128, 256), "value": noise(1, 128, 256)}, "as many blocks"),
        ({"atten_mask": torch.ones(2048, 2048, dtype=torch.int8).tril()}, "above the diagonal"),
    ],
)
def test_the_attention_stand_in_holds_the_documented_limits(change, limit):
    with pytest.raises(AssertionError, match=limit):
        NAMESPACE.npu_fused_infer_attention_score(**attention_arguments() | change)


@pytest.mark.parametrize(
    ("slots", "mode", "limit"),
    [([128, 129], "PA_NZ", "Norm"), ([128, -1], "Norm", "exist"), ([128, 128], "Norm", "unique")],
)
def test_the_write_stand_in_holds_the_documented_limits(slots, mode, limit):
    new, cache = noise(2, 2, 128), noise(2, 128, 2, 128)
    with pytest.raises(AssertionError, match=limit):
        NAMESPACE.npu_scatter_pa_kv_cache(
            new, new, cache, cache.clone(), torch.tensor(slots), cache_mode=mode
        )


def test_a_simulated_graph_rereads_tensors_and_freezes_lists():
    attend, arguments = NAMESPACE.npu_fused_infer_attention_score, attention_arguments()
    graph = runtime.NPUGraph()
    with runtime.graph(graph, auto_dispatch_capture=True):
        out = attend(**arguments)[0]
    arguments["query"].mul_(0.1)
    stale = attend(**arguments)[0]
    arguments["actual_seq_lengths_kv"][1] = 20
    graph.replay()
    assert torch.equal(out, stale)

    update = [{"actual_seq_lengths_kv": [3, 20]}]
    with pytest.raises(AssertionError, match="last replay has ended"):
        graph.update(update)
    runtime.synchronize()
    graph.update(update)
    graph.replay()
    assert torch.equal(out, attend(**arguments)[0])
    assert not torch.equal(out, stale)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.nonzero, lambda x: x[x > 0]])
def test_a_simulated_capture_refuses_to_read_on_the_host(read):
    with pytest.raises(AssertionError, match="on the host"), runtime.graph(runtime.NPUGraph()):
        read(torch.ones(1))
