"""All ranks get parts of one shape, which still add up to the whole model."""

import pytest
import torch

from engine import LLM
from engine.contract import Weight
from engine.models.layers.builder import Builder, Projection
from engine.models.sharding import Shard

from support.families import PROMPT, SCORED, save_family
from support.models import assert_matches, load_reference


def weight(values):
    return Weight(name="weight", shape=tuple(values.shape), read=lambda: values)


@pytest.mark.parametrize(("size", "ranks"), [(8, 4), (7, 2), (5, 4), (1, 3)])
def test_the_parts_of_an_mlp_are_equal_in_shape_and_sum_to_it(size, ranks):
    torch.manual_seed(0)
    x, up, bias, down = map(torch.randn, [(3,), (size, 3), (size,), (3, size)])
    total, shapes = torch.zeros(3), set()
    for shard in (Shard(rank, ranks) for rank in range(ranks)):
        unused = {"ops": None, "checkpoint": None, "max_model_len": 0, "features": frozenset()}
        builder, span = Builder(shard=shard, hidden_size=3, **unused), shard.span(size)
        own_up = Projection(weight(up), weight(bias)).slice_outputs(span)
        own_down = builder.row_shard(Projection(weight(down), None), span).weight
        shapes.add((own_up.weight.shape, own_up.bias.shape, own_down.shape))
        total += own_down.read() @ (own_up.weight.read() @ x + own_up.bias.read()).sigmoid()
    assert len(shapes) == 1
    torch.testing.assert_close(total, down @ (up @ x + bias).sigmoid())


@pytest.mark.slow
def test_four_ranks_with_two_groups_of_heads_and_uneven_experts(tmp_path):
    model = save_family(tmp_path, "nemotron_h", n_groups=2, moe_intermediate_size=30)
    with LLM(model, platform="cpu", dtype="float32", tensor_parallel_size=4) as llm:
        (result,) = llm.generate(PROMPT, SCORED)
    reference = load_reference(
        model, experts_implementation="eager"
    )  # The others need round sizes.
    assert_matches(reference, result, tolerance=1e-3)
