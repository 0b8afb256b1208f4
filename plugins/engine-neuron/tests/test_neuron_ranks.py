"""Ranks trace equal graphs, so that one compilation serves all. See also `on_torch_xla.py`."""

import pytest
import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from engine.contract import Compiler
from engine_neuron import _dynamo

from support.families import FAMILIES, save_family

# Neither the vocabulary nor an MLP divides among the ranks.
UNEVEN = {"vocab_size": 259, "intermediate_size": 95}
# These also take a rank's part out of what all ranks have gathered.
GATHERING = ["olmo3", "granitemoehybrid"]


class Operations(TorchDispatchMode, Compiler):
    """Notes each operator and its arguments as tracing would, with tensors by number."""

    def __init__(self):
        super().__init__()
        self.graph, self._numbers = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        call = operator, args, kwargs, result
        self.graph.append(_pytree.tree_map_only(torch.Tensor, self._describe, call))
        return result

    def _describe(self, tensor):
        return self._numbers.setdefault(tensor, len(self._numbers)), tensor.shape, tensor.dtype

    def compile(self, fn, example_inputs, bucket, cache_dir):
        with self:
            fn(*example_inputs)
        return lambda *inputs: None

    def fingerprint(self):
        return ""


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in ("llama", *GATHERING) else pytest.mark.slow)
        for family in FAMILIES
    ],
)
def test_ranks_call_the_same_operators(warm_up_rank, tmp_path, family):
    model, graphs = save_family(tmp_path / "model", family, **UNEVEN), []
    for rank in range(2):
        warm_up_rank(model, rank, 2, _dynamo.SimulatedDevice, compiler := Operations())
        graphs.append(compiler.graph)
    assert len(graphs[0]) > 100 and graphs[0] == graphs[1]


@pytest.mark.slow
def test_torch_compile_gives_each_rank_the_same_graph(warm_up_rank, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        # All that the SDK's compile cache keys a graph by.
        graphs.append((str(graph.graph), [(x.shape, x.dtype, x.stride()) for x in inputs]))
        return graph.forward

    monkeypatch.setattr(_dynamo, "checking_backend", backend)
    model = save_family(tmp_path / "model", "olmo3", **UNEVEN)
    for rank in (0, 3):
        torch.compiler.reset()
        warm_up_rank(model, rank, 4, _dynamo.SimulatedDevice)
    assert len(graphs) == 4 and graphs[:2] == graphs[2:]
