"""Faults in the features of contract 1.1, planted in `cpu`. Each is caught by its check."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import CodeType, Feature, Host, PackedSupport, Unsupported
from engine.cpu import CpuPlatform
from engine_conformance._running import CHECKS
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._platform import PlatformUnderTest
from engine_conformance._running._runner import run_check

from support.faulty import FaultyPlatform

IDS = list(CHECKS)
NEW = IDS[IDS.index("feature.primitives") : IDS.index("feature.packed") + 1]
EVERY_FORMAT = (PackedSupport(codes=get_args(CodeType), offsets=True, permuted=True),)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class PackedOps(sdk.TorchOps):
    """Decodes from the contract's description, and shares no code with the kit."""

    def matrix(self, weight):
        return super().matrix(self.unpacked(weight))

    def expert_matrices(self, weight):
        return super().expert_matrices(self.unpacked(weight))

    def unpacked(self, weight):
        if weight.packed is None:
            return weight
        halves = [
            self.decoded(run.read(*span))
            for run in weight.packed
            for span in ((0, run.rows // 2), (run.rows // 2, run.rows))
        ]
        return replace(weight, read=lambda: torch.tensor(np.vstack(halves)).view(weight.shape))

    def decoded(self, values):
        format = values.format
        codes = self.levels(values).reshape(len(values.codes), -1, format.group_size)
        if values.zero_points is not None:
            codes = codes - values.zero_points[..., None]
        elif format.shift == "symmetric" and format.codes.startswith("uint"):
            codes = codes - 2 ** (int(format.codes[4]) - 1)
        weights = codes * values.group_scales()[..., None]
        if values.offsets is not None:
            weights += values.group_offsets()[..., None]
        weights = weights.reshape(len(weights), -1)
        if values.input_order is not None:
            weights[:, values.input_order] = weights.copy()
        return weights

    def levels(self, values):
        if values.format.codes == "e4m3":
            return torch.tensor(values.codes.copy()).view(torch.float8_e4m3fn).float().numpy()
        return E2M1[values.codes] if values.format.codes == "e2m1" else values.codes.astype(float)


ROLES = {
    "ops": PackedOps,
    "attention": sdk.ReferenceAttention,
    "recurrence": sdk.TorchRecurrence,
    "worker": sdk.TorchWorker,
}


class Platform(FaultyPlatform):
    roles = ROLES

    def capabilities(self, *arguments):
        return replace(super().capabilities(*arguments), packed=EVERY_FORMAT)

    def create_attention(self, config):
        return self.classes["attention"](sdk.TorchDevice(config))

    def create_worker(self, config):
        device = sdk.TorchDevice(config)
        parts = {role: self.classes[role](device) for role in ("ops", "recurrence")}
        attention, compiler = self.create_attention(config), self.create_compiler(config)
        return self.classes["worker"](device, attention, compiler, **parts)


def outcome(platform, id, folder):
    probe = platform.probe(Host(packages={"torch": "2"}))
    under_test = PlatformUnderTest(
        name="acme", platform=platform, probe=probe, simulate=False, options={}
    )
    return run_check(Harness(under_test, folder), CHECKS[id])


def in_batch(**changes):
    """The worker sees these fields of a batch changed."""

    def fault(forward, batch):
        forward(replace(batch, **{name: change(batch) for name, change in changes.items()}))

    return "worker", "forward", fault


def in_values(**changes):
    def fault(decoded, values):
        given = {
            k: f(getattr(values, k)) for k, f in changes.items() if getattr(values, k) is not None
        }
        return decoded(replace(values, **given))

    return "ops", "decoded", fault


def naive_softplus(unary, x, kind):
    return x.exp().log1p() if kind == "softplus" else unary(x, kind)


def threshold_mask(_, x, k):
    return (x >= x.topk(k).values[..., -1:]).to(x.dtype)


def renormalized(dispatch, x, weights, top_k):
    return dispatch(x, weights / weights.sum(-1, keepdim=True).clamp_min(1e-9), top_k)


def zero_times_overflow(_, x, routing):
    """A product with a weight of 0 keeps the NaN that is in an unused row."""
    weights = routing._weights.unsqueeze(2)
    return (x[routing._order.argsort()].view(*weights.shape[:2], -1) * weights).sum(1)


def scaled_by_batch(dispatch, x, weights, top_k):
    """As with one scale for the step's weights."""
    largest = weights.max().clamp_min(1)
    return dispatch(x, weights / largest * largest, top_k)


def sinks_as(change):
    def fault(attend, layer, q, k, v, sinks, *rest):
        return attend(layer, q, k, v, change(layer, sinks), *rest)

    return "attention", "attend_with_sinks", fault


def stale_times_zero(conv, x, weight, bias, slots, meta):
    stale = [slots[group.read].sum() for group in meta.groups]
    return conv(x, weight, bias, slots, meta) + 0 * sum(stale)


def snapshot_consumed(scan, *arguments):
    """The state is updated where it was read, and then copied."""
    out, (slots, meta) = scan(*arguments), arguments[-2:]
    for group in meta.groups:
        slots[group.read] = slots[group.write]
    return out


def state_in_16_bits(scan, *arguments):
    out, slots = scan(*arguments), arguments[-2]
    slots.copy_(slots.bfloat16())
    return out


def key_heads_in_turn(scan, q, k, v, *rest):
    order = torch.arange(4).view(-1, q.shape[1]).T.flatten()
    gates = [gate[..., order] for gate in rest[:2]]
    return scan(q, k, v[:, order], *gates, *rest[2:])[:, order.argsort()]


def by_spec(allocate, spec, count):
    return vars(allocate.__self__).setdefault(str(spec), allocate(spec, count))


# For each check: what the finding must mention, then the role, the method and the fault.
# fmt: off
FAULTS = {
    "feature.primitives": {
        "softplus overflows": ("", "ops", "unary", naive_softplus),
        "softmax without its maximum": (
            "", "ops", "softmax", lambda _, x: x.exp() / x.exp().sum(-1, keepdim=True)),
        "top-k by a threshold": ("with ties", "ops", "top_k_mask", threshold_mask),
    },
    "feature.routed-experts": {
        "weights renormalized": ("1 of 4 experts", "ops", "dispatch", renormalized),
        "bias dropped": (
            "unused ones", "ops", "expert_linear", lambda f, x, r, m, b: f(x, r, m, None)),
        "expert ids in 8 bits": (
            "of 512 experts", "ops", "expert_matrices",
            lambda f, w: f(w)[torch.arange(w.shape[0]) % 256]),
        "an unused expert's overflow gets out": ("nan", "ops", "combine", zero_times_overflow),
        "one token's NaN spreads": ("of 9 tokens", "ops", "dispatch", scaled_by_batch),
    },
    "feature.latent-attention": {
        "keys cut to 512 channels": (
            "512 + 64", "attention", "attend",
            lambda f, layer, q, *rest: f(layer, q * (torch.arange(q.shape[2]) < 512), *rest)),
        "first head's matrix for all": (
            "3 heads", "ops", "head_linear", lambda f, x, m: f(x, m[:1].expand_as(m))),
    },
    "feature.attention-sinks": {
        "sinks scaled": ("sinks:", *sinks_as(lambda layer, sinks: sinks * layer.scale)),
        "sinks capped": (
            "capped",
            *sinks_as(lambda la, s: la.softcap * (s / la.softcap).tanh() if la.softcap else s)),
    },
    "feature.cache-groups": {
        "group 1's table for all later ones": (
            "", *in_batch(group_tables=lambda b: b.group_tables[-1:] * len(b.group_tables))),
        "groups left out of the budget": (
            "group_block_bytes=()", "worker", "load",
            lambda f, m: replace(f(m), group_block_bytes=())),
    },
    "feature.rope-positions": {
        "ignored": ("rope_positions", *in_batch(rope_positions=lambda b: None)),
        "held in 16 bits": ("rope_positions", *in_batch(
            rope_positions=lambda b: None if (p := b.rope_positions) is None else p & 0xFFFF)),
        "the model is called as in 1.0": (
            "None", "worker", "load",
            lambda f, m: f(replace(m, build=lambda ops: m.build(ops).__call__))),
    },
    "feature.causal-conv": {
        "a stale slot is multiplied by 0": ("nan", "recurrence", "causal_conv", stale_times_zero),
        "the state is read where it is written": (
            "nan", *in_batch(read_slots=lambda b: b.write_slots)),
        "layers of one shape share their slots": ("4 taps", "recurrence", "allocate", by_spec),
    },
    "feature.gated-delta-rule": {
        "a snapshot is overwritten": (
            "of 21 tokens", "recurrence", "gated_delta_rule", snapshot_consumed),
        "the state is kept in bfloat16": (
            "128 by 128", "recurrence", "gated_delta_rule", state_in_16_bits),
        "slots left out of the budget": (
            "slot_bytes=0", "worker", "load", lambda f, m: replace(f(m), slot_bytes=0)),
    },
    "feature.selective-scan": {
        "key heads taken in turn": ("128 by 64", "recurrence", "selective_scan", key_heads_in_turn),
        "dt clamped": (
            "128 by 64", "recurrence", "selective_scan",
            lambda f, q, k, v, dt, *rest: f(q, k, v, dt.clamp_max(1), *rest)),
    },
    "feature.packed": {
        "declared and never read": (
            "it is not in GPTQ", "ops", "unpacked", lambda _, weight: weight),
        "zero points off by one": (
            "8-bit GPTQ", *in_values(zero_points=lambda z: z + 1.0 * (z < 255))),
        "scales lose their sign": ("Q4_0", *in_values(scales=np.abs)),
        "input order inverted": ("desc_act", *in_values(input_order=np.argsort)),
        "FP8 subnormals flushed": (
            "block FP8", "ops", "levels", lambda f, v: f(v) * (abs(f(v)) >= 2**-6)),
    },
    "setting.dtypes": {
        "to_float32 does nothing": ("to_float32", "ops", "to_float32", lambda _, x: x),
    },
}
# fmt: on


@pytest.mark.parametrize(("id", "name"), [(id, name) for id in FAULTS for name in FAULTS[id]])
def test_a_planted_fault_is_caught_by_its_check(id, name, tmp_path):
    mention, *fault = FAULTS[id][name]
    (finding,) = outcome(Platform(*fault), id, tmp_path).findings
    assert "Traceback" not in finding.found, "the check must see it, and not trip over it"
    assert mention in finding.found


@pytest.mark.parametrize("id", [*NEW, "setting.dtypes"])
def test_without_a_fault_the_check_passes(id, tmp_path):
    assert id in FAULTS
    found = outcome(Platform(), id, tmp_path)
    assert (found.findings, found.skipped) == ((), None)


@pytest.mark.parametrize("id", NEW)
def test_an_undeclared_feature_is_a_skip_that_says_so(id, tmp_path):
    class Bare(CpuPlatform):
        def capabilities(self, *arguments):
            return replace(super().capabilities(*arguments), features=frozenset[Feature]())

    assert "declare" in outcome(Bare(), id, tmp_path).skipped


def test_refusing_the_real_size_is_no_pass_and_hides_no_fault(tmp_path):
    class Narrow(Platform):
        def capabilities(self, probe, model, config):
            if any(layer.head_size > 256 for layer in model.layers):
                raise Unsupported("Heads have 256 channels at most.")
            return super().capabilities(probe, model, config)

    id = "feature.latent-attention"
    assert "refuses: 3 heads on a latent of 512" in outcome(Narrow(), id, tmp_path).skipped
    _, *fault = FAULTS[id]["first head's matrix for all"]
    assert outcome(Narrow(*fault), id, tmp_path).findings
