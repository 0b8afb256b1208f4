from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine.contract import Adjustment, Sampling
from engine.sdk import Sampler, TorchDevice

PROBABILITIES = [0.05, 0.4, 0.1, 0.3, 0.15]
LOGITS = torch.tensor(PROBABILITIES).log() + 2


def sample(logits, **fields):
    rows = len(logits)
    arrays = {
        "temperature": np.ones(rows, np.float32),
        "min_p": np.zeros(rows, np.float32),
        "top_k": np.zeros(rows, np.int32),
        "top_p": np.ones(rows, np.float32),
        "seeds": np.random.default_rng(0).integers(2**63, size=rows, dtype=np.uint64),
        "forced_ids": np.full(rows, -1, np.int32),
    }
    for name in arrays.keys() & fields.keys():
        arrays[name][:] = fields.pop(name)
    sampler = Sampler(TorchDevice(SimpleNamespace(dtype="float32")))
    return sampler.sample(logits, Sampling(**arrays, **fields)).result()


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.3, 0.15]),
    ],
)
def test_draws_follow_the_filtered_distribution(fields, weights):
    counts = np.bincount(sample(LOGITS.repeat(20000, 1), **fields).token_ids, minlength=5)
    assert list(counts > 0) == [weight > 0 for weight in weights]
    assert counts / 20000 == pytest.approx(np.array(weights) / sum(weights), abs=0.012)


def test_a_row_is_not_affected_by_its_neighbours():
    logits = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    rows = {"top_k": [0, 5, 0, 0], "top_p": [1, 1, 0.5, 1], "temperature": [1, 2, 1, 0]}
    for seed in range(20):
        together = sample(logits, seeds=seed, **rows).token_ids
        for i in range(4):
            own = {name: values[i] for name, values in rows.items()}
            assert sample(logits[i : i + 1], seeds=seed, **own).token_ids[0] == together[i]


def adjustment(repeated=(), penalty=1.0, bias=None, allowed=None):
    return Adjustment(
        row=1,
        repeated_ids=np.array(repeated, np.int32),
        repetition_penalty=penalty,
        bias_ids=np.array(list(bias or {}), np.int32),
        bias=np.array(list((bias or {}).values()), np.float32),
        allowed=None if allowed is None else np.array([allowed], np.int32),
    )


@pytest.mark.parametrize(
    ("change", "token"),
    [
        (adjustment(repeated=[1], penalty=2), 3),
        (adjustment(bias={0: 5}), 0),
        (adjustment(bias={1: -np.inf, 3: -np.inf}), 4),
        (adjustment(allowed=0b00101), 2),
    ],
)
def test_an_adjustment_moves_its_row_and_not_the_logprobs(change, token):
    result = sample(LOGITS.repeat(2, 1), temperature=0, adjustments=(change,), top_logprobs=2)
    assert result.token_ids.tolist() == [1, token]
    assert np.exp(result.logprobs) == pytest.approx([0.4, PROBABILITIES[token]])
    assert result.top_ids.tolist() == [[1, 3], [1, 3]]


def test_a_forced_token_is_scored_and_ranked():
    result = sample(LOGITS.repeat(2, 1), temperature=0, forced_ids=[2, -1], top_logprobs=0)
    assert (result.token_ids.tolist(), result.ranks.tolist()) == ([2, 1], [4, 1])
