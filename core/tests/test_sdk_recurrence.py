"""`TorchRecurrence` against the contract's formulas, applied a token at a time in float64."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from engine import sdk
from engine.contract import Bucket, ConvSpec, RecurrenceSpec

SIZES = {"heads": 4, "key_heads": 2, "key_size": 8, "value_size": 6}
CONV = ConvSpec(channels=5, kernel_size=4)
DELTA = RecurrenceSpec(kind="gated_delta_rule", **SIZES)
MAMBA = RecurrenceSpec(kind="selective_scan", **SIZES)
SPECS = pytest.mark.parametrize("spec", [CONV, DELTA, MAMBA], ids=["conv", "delta", "mamba"])


class Layer:
    """A layer with random inputs for each position of a few sequences, and NaN in every slot."""

    def __init__(self, spec, dtype="float32", sequences=4, length=220):
        torch.manual_seed(0)
        device = sdk.TorchDevice(SimpleNamespace(dtype=dtype))
        self.spec, self.recurrence = spec, sdk.TorchRecurrence(device)
        self.slots = self.recurrence.allocate(spec, 48).fill_(torch.nan)
        assert self.slots.nbytes == 48 * self.recurrence.slot_bytes(spec)

        def noise(*shape):
            return torch.randn(sequences, length, *shape)

        if spec is CONV:
            self.method = self.recurrence.causal_conv
            self.inputs = [noise(5).to(device.dtype)]
            self.constants = [torch.randn(5, 4).to(device.dtype), torch.randn(5).to(device.dtype)]
            return
        self.method = getattr(self.recurrence, spec.kind)
        q, k = functional.normalize(noise(2, 2, 8), dim=-1).to(device.dtype).unbind(2)
        self.inputs = [q, k, noise(4, 6).to(device.dtype)]
        # From heads that forget nothing to heads that forget all at once.
        rates = -torch.tensor([1e-4, 0.1, 2.0, 300.0])
        if spec is DELTA:
            self.inputs += [functional.softplus(noise(4)) * rates, noise(4).sigmoid()]
            self.constants = []
        else:
            self.inputs += [functional.softplus(noise(4))]
            self.constants = [rates]

    def expected(self, sequence, end):
        inputs = [x[sequence, :end].double() for x in self.inputs]
        if self.spec is CONV:
            weight, bias = (x.double() for x in self.constants)
            x = functional.pad(inputs[0].T, (3, 0))
            return functional.conv1d(x, weight[:, None], bias, groups=5).T
        state, results = torch.zeros(4, 8, 6, dtype=torch.float64), []
        for q, k, v, *gates in zip(*inputs, strict=True):
            q, k = q.repeat_interleave(2, 0)[:, None], k.repeat_interleave(2, 0)[:, None]
            gates, v = [gate[:, None, None] for gate in gates], v[:, None]
            if self.spec is DELTA:
                state = state * gates[0].exp()
                state = state + k.mT * (gates[1] * (v - k @ state))
            else:
                decay = (self.constants[0][:, None, None] * gates[0]).exp()
                state = decay * state + k.mT * (gates[0] * v)
            results.append((q @ state)[:, 0])
        return torch.stack(results)

    def check(self, spans, bucket=None, tolerance=2e-4):
        """Runs a step of (sequence, start, end, read slot, write slot)."""
        _, starts, ends, read, write = np.array(spans, np.int32).T
        batch = sdk.scratch_batch((ends - starts).tolist(), 16)
        batch = replace(batch, past_lens=starts, read_slots=read, write_slots=write)
        inputs = [torch.cat([x[s, a:b] for s, a, b, *_ in spans]) for x in self.inputs]
        count = len(inputs[0])
        if bucket:
            spare = bucket.tokens - count
            inputs = [torch.cat([x, x.new_full((spare, *x.shape[1:]), torch.nan)]) for x in inputs]
        before = self.slots.clone()
        meta = self.recurrence.plan(batch, bucket)
        found = self.method(*inputs, *self.constants, self.slots, meta)
        assert (len(found), found.dtype) == (len(inputs[0]), inputs[0].dtype)
        expected = torch.cat([self.expected(s, b)[a:] for s, a, b, *_ in spans])
        torch.testing.assert_close(found[:count].double(), expected, atol=tolerance, rtol=tolerance)
        others = np.setdiff1d(np.arange(1, len(before)), write)
        torch.testing.assert_close(
            self.slots[others], before[others], atol=0, rtol=0, equal_nan=True
        )


@SPECS
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 1e-2)])
def test_ragged_chunks_and_then_single_tokens(spec, dtype, tolerance):
    layer, lengths = Layer(spec, dtype), [0] * 4
    for news in ([1, 130, 2, 64], [65, 1, 3, 70], [1, 1, 1, 1], [5, 7, 1, 2]):
        spans = [(s, lengths[s], lengths[s] + new, s + 1, s + 1) for s, new in enumerate(news)]
        layer.check(spans, tolerance=tolerance)
        lengths = [span[2] for span in spans]


@SPECS
def test_sequences_go_on_from_one_snapshot(spec):
    layer = Layer(spec)
    layer.check([(0, 0, 16, 1, 1)])
    layer.check([(0, 16, 17, 1, 2), (0, 16, 30, 1, 3)])
    layer.check([(0, 16, 17, 1, 1), (0, 16, 90, 1, 4), (0, 30, 31, 3, 5)])


@SPECS
def test_more_sequences_than_one_group_holds(spec):
    layer = Layer(spec, sequences=40, length=2)
    for position in range(2):
        layer.check([(s, position, position + 1, s + 1, s + 1) for s in range(40)])


@SPECS
def test_padding_changes_no_state(spec):
    layer = Layer(spec)
    prefill = Bucket(sequences=2, query_len=100, context_len=220, logit_rows=2)
    decode = Bucket(sequences=4, query_len=1, context_len=220, logit_rows=4)
    layer.check([(0, 0, 70, 1, 1), (1, 0, 2, 2, 2)], prefill)
    layer.check([(0, 70, 73, 1, 3)], prefill)
    layer.check([(0, 73, 74, 3, 3), (1, 2, 3, 2, 2), (2, 0, 1, 4, 4)], decode)
    layer.check([(1, 3, 4, 2, 2)], decode)


def test_the_delta_rule_on_a_key_that_repeats_with_no_decay():
    layer = Layer(DELTA)
    _, k, _, log_decay, beta = layer.inputs
    k[:], log_decay[:], beta[:] = k[0, 0].clone(), 0, 1
    layer.check([(0, 0, 200, 1, 1)])
