"""Routed experts against a sum over all experts."""

import numpy as np
import pytest
import torch

from engine.contract import Weight

EXPERTS, TOP_K = 12, 3


def weight(values):
    return Weight(name="experts", shape=tuple(values.shape), read=lambda: values, role="experts")


def mixture(matrices, bias=None):
    def graph(ops, x, shares):
        x, routing = ops.dispatch(x, shares, TOP_K)
        offsets = None if bias is None else ops.constant(weight(bias))
        x = ops.expert_linear(x, routing, ops.expert_matrices(weight(matrices)), offsets)
        return ops.combine(x, routing)

    return graph


def inputs(tokens, width):
    rng = np.random.default_rng(tokens)
    shares = rng.random((tokens, EXPERTS), np.float32)
    shares[shares < np.sort(shares)[:, -TOP_K, None]] = 0
    return rng.standard_normal((tokens, width), np.float32), shares


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize(
    ("settings", "width", "held_as", "least", "most"),
    [
        ({"dtype": "float32"}, 64, "f32", 0, 1e-6),
        ({"dtype": "float16"}, 64, "i8", 0, 3e-5),
        ({"dtype": "float16"}, 50, "i8", 0, 3e-5),
        ({"dtype": "float16"}, 2880, "i8", 0, 3e-5),
        ({"quantization": "int8"}, 64, "i8", 0.001, 0.01),
        ({"quantization": "int4"}, 128, "u4", 0.03, 0.12),
        # These round the activations too, on a CPU with VNNI.
        ({"dtype": "float16", "quantization": "int8"}, 64, "i8", 0.001, 0.015),
        ({"dtype": "float16", "quantization": "int4"}, 128, "u4", 0.03, 0.12),
    ],
)
def test_experts_match(settings, width, held_as, least, most, configure, compiled, kernels):
    matrices, bias = random(EXPERTS, 40, width), random(EXPERTS, 40)
    step = compiled(configure(**settings), mixture(matrices, bias), *inputs(1, width))
    for tokens in (1, 2, 9, 150, 1):
        x, shares = inputs(tokens, width)
        each = (matrices.double().numpy() @ x.T).transpose(2, 0, 1) + bias.float().numpy()
        expected = np.einsum("te,teo->to", shares, each)
        assert least <= np.linalg.norm(step(x, shares) - expected) / np.linalg.norm(expected) < most
    assert {x for x in kernels(step) if x[0] != "Gather"} == {("GatherMatmul", held_as)}


def test_an_expert_that_was_not_chosen_adds_nothing(configure, compiled):
    matrices = random(EXPERTS, 8, 16).float()
    matrices[1:] = torch.inf
    x, shares = inputs(2, 16)
    shares[...] = 0
    shares[0, 0] = 0.5
    result = compiled(configure(), mixture(matrices), x, shares)(x, shares)
    np.testing.assert_allclose(result, shares[:, :1] * (x @ matrices[0].numpy().T), atol=1e-5)


def test_a_row_of_nan_reaches_only_its_own_token(configure, compiled):
    x, shares = inputs(9, 16)
    step = compiled(configure(), mixture(random(EXPERTS, 8, 16)), x, shares)
    expected = step(x, shares).copy()
    shares[4] = expected[4] = np.nan
    np.testing.assert_allclose(step(x, shares), expected, atol=1e-5, equal_nan=True)
