"""The optional ops of `TorchOps`, against plain loops."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from engine import sdk
from engine.contract import Bucket, Capabilities

TOKENS, EXPERTS, WIDTH, INNER = 6, 8, 10, 4
BUCKET = Bucket(sequences=TOKENS, query_len=1, context_len=8, logit_rows=TOKENS)
MODES = {
    "eager": {},
    "captured": {"buckets": (BUCKET,)},
    "static": {"buckets": (BUCKET,), "static_shapes": True},
}


def ops_for(mode="eager", dtype="float32", cls=sdk.TorchOps):
    torch.manual_seed(0)
    capabilities = Capabilities(dtypes=(dtype,), block_size=16, **MODES[mode])
    return cls(sdk.TorchDevice(SimpleNamespace(dtype=dtype, capabilities=capabilities)))


def softmax_experts(ops, tokens=TOKENS):
    """A call of `experts`, and its right result."""
    x, logits = torch.randn(tokens, WIDTH), torch.randn(tokens, EXPERTS)
    gate_up, down = torch.randn(EXPERTS, 2 * INNER, WIDTH), torch.randn(EXPERTS, WIDTH, INNER)
    expected = torch.zeros_like(x)
    for token, (chosen, experts) in enumerate(zip(*logits.topk(2), strict=True)):
        for share, expert in zip(chosen.softmax(0), experts, strict=True):
            gate, up = (gate_up[expert] @ x[token]).chunk(2)
            expected[token] += share * (down[expert] @ (functional.silu(gate) * up))
    return lambda: ops.experts(x, logits, gate_up, down, 2, True, "silu"), expected


@pytest.mark.parametrize("mode", MODES)
def test_softmax_experts(mode):
    call, expected = softmax_experts(ops_for(mode))
    torch.testing.assert_close(call(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_exactly_top_k_experts_are_chosen_among_equals(mode):
    x, logits = torch.ones(TOKENS, 1), torch.zeros(TOKENS, EXPERTS)
    gate_up, down = torch.ones(EXPERTS, 2, 1), torch.ones(EXPERTS, 1, 1)
    found = ops_for(mode).experts(x, logits, gate_up, down, 3, False, "relu")
    torch.testing.assert_close(found, x * 3 / EXPERTS)


@pytest.mark.parametrize("mode", MODES)
def test_routed_experts_keep_overflows_and_nan_to_themselves(mode):
    ops = ops_for(mode)
    x, bias = torch.randn(TOKENS, WIDTH), torch.randn(EXPERTS, INNER)
    matrices = torch.randn(EXPERTS, INNER, WIDTH)
    weights = torch.rand(TOKENS, EXPERTS)
    weights[:, 0] = 0
    weights *= ops.top_k_mask(weights, 3)
    weights[1] = torch.eye(EXPERTS)[5]
    expected = torch.einsum("te,eto->to", weights, x @ matrices.mT + bias[:, None])
    matrices[0], weights[2], expected[2] = torch.inf, torch.nan, torch.nan
    rows, routing = ops.dispatch(x, weights, 3)
    found = ops.combine(ops.expert_linear(rows, routing, matrices, bias), routing)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("mode", ["eager", "captured"])
def test_outside_a_bucket_only_the_chosen_experts_are_computed(mode):
    ops, tokens = ops_for(mode), TOKENS - 1
    call, _ = softmax_experts(ops, tokens)
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == tokens * 2 * (2 * 3 * INNER * WIDTH)
    rows, _ = ops.dispatch(torch.ones(tokens, WIDTH), torch.eye(EXPERTS)[:tokens], 2)
    assert len(rows) == tokens * 2


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.tensors += [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        return result


def test_with_static_shapes_experts_have_no_64_bit_values_as_in_1_0():
    call, _ = softmax_experts(ops_for("static"))
    with Results() as results:
        call()
    assert max(tensor.element_size() for tensor in results.tensors) == 4


def test_a_subclass_from_1_0_may_use_the_new_names_for_other_things():
    class Old(sdk.TorchOps):
        top_k_mask = softmax = dispatch = combine = expert_linear = sum = None

        def __init__(self, device):
            self.device = device

    call, expected = softmax_experts(ops_for(cls=Old))
    torch.testing.assert_close(call(), expected, atol=1e-4, rtol=1e-4)


def test_binary_keeps_the_precision_of_its_first_argument():
    ops, a = ops_for(dtype="float16"), torch.tensor([[-2.0, 3.0]], dtype=torch.float16)
    for b, kind, expected in [
        (torch.tensor([1.0, 2.0]), "multiply", [-2, 6]),
        (torch.tensor([[0.5]]), "maximum", [0.5, 3]),
        (1e30, "minimum", [-2, 3]),
        (4, "divide", [-0.5, 0.75]),
    ]:
        found = ops.binary(a, b, kind)
        assert (found.dtype, found.tolist()) == (torch.float16, [expected])


def test_each_head_has_its_own_matrix():
    ops, x, matrices = ops_for(), torch.randn(5, 3, 4), torch.randn(3, 7, 4)
    expected = torch.einsum("thi,hoi->tho", x, matrices)
    torch.testing.assert_close(ops.head_linear(x, matrices), expected)
