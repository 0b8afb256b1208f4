import subprocess
import sys
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine.contract import Adjustment, Sampling
from engine.sdk import NumpySampler, Sampler, TorchDevice
from engine.sdk._noise import exponential_noise, noise_offsets
from engine.sdk._random_sampling import RandomSampler, top_p_attempts

PROBABILITIES = [0.05, 0.4, 0.1, 0.3, 0.15]
LOGITS = torch.tensor(PROBABILITIES).log() + 2


def sampling(rows, **fields):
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
    return Sampling(**arrays, **fields)


def sample_with(library, logits, **fields):
    if library == "numpy":
        return NumpySampler().sample(logits.numpy(), sampling(len(logits), **fields)).result()
    sampler = Sampler(TorchDevice(SimpleNamespace(dtype="float32")))
    with pytest.MonkeyPatch.context() as patch:
        if library == "torch as on a GPU":
            patch.setattr(torch.Tensor, "is_cpu", False)
        return sampler.sample(logits, sampling(len(logits), **fields)).result()


@pytest.fixture(params=["torch", "torch as on a GPU", "numpy"])
def sample(request):
    return partial(sample_with, request.param)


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
def test_draws_follow_the_filtered_distribution(sample, fields, weights):
    counts = np.bincount(sample(LOGITS.repeat(8000, 1), **fields).token_ids, minlength=5)
    assert list(counts > 0) == [weight > 0 for weight in weights]
    assert counts / 8000 == pytest.approx(np.array(weights) / sum(weights), abs=0.018)


@pytest.mark.parametrize("top_p", [1, 0.9, 0.3, 0.1])
def test_top_p_is_exact_where_many_draws_are_rejected(top_p):
    """Nearly flat, with ties. Core's seeds differ by a constant stride, as these do."""
    logits, rows = (torch.arange(100) * 37 % 100 // 2 / 40).float(), 10_000
    weights = logits.double().softmax(-1).numpy()
    likelier = (weights * (weights > weights[:, None])).sum(-1)
    kept = likelier < top_p
    fields = {"top_p": top_p, "seeds": np.arange(rows)}
    tokens = sample_with("torch as on a GPU", logits.expand(rows, -1), **fields).token_ids
    counts = np.bincount(tokens, minlength=100)
    assert (counts > 0).tolist() == kept.tolist()
    expected, freedom = weights[kept] / weights[kept].sum() * rows, kept.sum() - 1
    chi_square = ((counts[kept] - expected) ** 2 / expected).sum()
    assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5


def test_top_p_gets_more_attempts_the_less_it_keeps():
    top_p = np.float32([0.99, 0.95, 0.9, 0.5, 1e-9])
    assert top_p_attempts(top_p, 151_936).tolist() == [4, 5, 6, 10, 45]


def test_the_noise_is_exponential_independent_and_the_same_on_a_device():
    seeds, width = np.arange(4000, dtype=np.uint64), 64
    sampler = RandomSampler(TorchDevice(SimpleNamespace(dtype="float32")))
    first, second = (noise.numpy() for noise in sampler._noise(seeds, [4000, 4000], width))
    on_host = [exponential_noise(offsets, width) for offsets in noise_offsets(seeds[:50], 1)]
    np.testing.assert_allclose(second[:50], on_host, rtol=1e-6)
    uniform = np.sort(1 - np.exp(-first.ravel()))
    distance = abs(uniform - np.linspace(0, 1, uniform.size)).max()
    assert distance < 2 / uniform.size**0.5, "Kolmogorov and Smirnov's test"
    # Between places, between attempts, and between one seed and the next.
    correlations = np.corrcoef(np.hstack([first[1:], second[1:], first[:-1]]), rowvar=False)
    assert abs(correlations - np.eye(3 * width)).max() < 5.5 / 4000**0.5


def test_a_device_is_not_waited_for_and_sorts_only_top_k():
    """A tensor on torch's meta device has no values, so reading one on the host raises."""
    uploaded, sorts = [], []

    class Meta(TorchDevice):
        torch_device = torch.device("meta")

        def upload(self, array):
            uploaded.append(array.nbytes)
            return super().upload(array)

        def download(self, tensors, into):
            return tensors

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(name in str(op) for name in ("sort", "topk", "kthvalue", "cumsum")):
                sorts.append((op.overloadpacket.__name__, *args[0].shape, args[1]))
            return op(*args, **kwargs or {})

    sampler = Sampler(Meta(SimpleNamespace(dtype="float32")))
    logits = torch.empty(256, 151_936, device="meta")
    asked = sampling(256, top_p=0.9, top_k=[0, 0, 0, 20] * 64, temperature=[0, *[0.6] * 255])
    sampler.sample(logits, asked)
    uploaded.clear()
    with Watch():
        assert sampler.sample(logits, asked)["token_ids"].shape == (256,)
    assert sorts == [("topk", 64, 390**2, 20), ("cumsum", 64, 20, -1)]
    assert sum(uploaded) < 256 * 128


def test_a_row_is_not_affected_by_its_neighbours(sample):
    logits = torch.randn(6, 1000, generator=torch.Generator().manual_seed(0))
    rows = {"top_k": [0, 5, 0, 0, 0, 900], "top_p": [1, 1, 0.5, 1, 0.05, 0.7]}
    rows["temperature"] = [1, 2, 1, 0, 3, 1]
    for seed in range(20):
        together = sample(logits, seeds=seed, **rows).token_ids
        for i in range(6):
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
def test_an_adjustment_moves_its_row_and_not_the_logprobs(sample, change, token):
    result = sample(LOGITS.repeat(2, 1), temperature=0, adjustments=(change,), top_logprobs=2)
    assert result.token_ids.tolist() == [1, token]
    assert np.exp(result.logprobs) == pytest.approx([0.4, PROBABILITIES[token]])
    assert result.top_ids.tolist() == [[1, 3], [1, 3]]


def test_a_forced_token_is_scored_and_ranked(sample):
    result = sample(LOGITS.repeat(2, 1), temperature=0, forced_ids=[2, -1], top_logprobs=0)
    assert (result.token_ids.tolist(), result.ranks.tolist()) == ([2, 1], [4, 1])


@pytest.mark.parametrize("spread", [0.01, 1, 5])
@pytest.mark.parametrize("library", ["torch", "torch as on a GPU"])
def test_both_samplers_draw_the_same_from_strided_logits(spread, library):
    rng, rows, vocab_size = np.random.default_rng(0), 96, 5003
    memory = (rng.standard_normal((rows, vocab_size + 13)) * spread).astype(np.float32)
    logits, before = torch.from_numpy(memory)[:, :vocab_size], memory.copy()
    changes = [
        Adjustment(
            row=row,
            repeated_ids=rng.permutation(vocab_size)[:900].astype(np.int32),
            repetition_penalty=1.3,
            bias_ids=rng.permutation(vocab_size)[:3].astype(np.int32),
            bias=np.array([2, -np.inf, -1], np.float32),
            allowed=rng.integers(-(2**31), 2**31, 157, np.int32) if row % 2 else None,
        )
        for row in range(0, rows, 3)
    ]
    fields = {
        "temperature": rng.choice([0, 0.6, 1, 2], rows),
        "min_p": rng.choice([0, 0, 0.05], rows),
        "top_k": rng.choice([0, 0, 2, 40, 3000], rows),
        "top_p": rng.choice([1, 1e-9, 0.3, 0.9, 0.999], rows),
        "forced_ids": rng.choice([-1, -1, -1, 7], rows),
        "adjustments": tuple(changes),
        "top_logprobs": 5,
    }
    ours, theirs = sample_with("numpy", logits, **fields), sample_with(library, logits, **fields)
    assert np.array_equal(memory, before)
    memory[:] = np.nan
    assert ours.token_ids.tolist() == theirs.token_ids.tolist()
    assert ours.top_ids.tolist() == theirs.top_ids.tolist()
    assert ours.ranks == pytest.approx(theirs.ranks, abs=2)
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)
    assert ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"top_p": 0.5, "top_logprobs": 2},
        {"temperature": 0, "adjustments": (adjustment(repeated=[2], penalty=2, allowed=0b11),)},
    ],
)
def test_a_row_that_is_not_finite_is_reported(sample, bad, fields):
    logits = LOGITS.repeat(3, 1)
    logits[1, 2], logits[2, 2] = bad, -np.inf
    result = sample(logits, **fields)
    assert result.finite.tolist() == [True, False, True]
    assert set(result.token_ids) <= set(range(5))


def test_numpy_carries_the_last_choices():
    sampler = NumpySampler()
    sampler.sample(np.eye(4, dtype=np.float32)[[3, 1]], sampling(2, temperature=0))
    carried = sampler.carry(np.array([0, 9, 0], np.int32), np.array([1, -1, 0], np.int32))
    assert (carried.tolist(), carried.dtype) == ([1, 9, 3], np.int32)


def test_numpy_needs_memory_for_a_few_rows_and_sorts_none(monkeypatch):
    logits = np.random.default_rng(0).random((64, 50_016), np.float32)[:, :50_000]
    sorted_sizes, sort = [], np.sort
    monkeypatch.setattr(np, "sort", lambda values: sorted_sizes.append(len(values)) or sort(values))
    NumpySampler().sample(logits[:1], sampling(1))  # The table of noise is made once.
    tracemalloc.start()
    NumpySampler().sample(logits, sampling(64, top_p=0.9, top_logprobs=20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 8
    assert not sorted_sizes


def test_the_numpy_sampler_loads_no_torch():
    code = "import sys; from engine.sdk import NumpySampler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
