"""Steps that overlap give what steps in turn give, and ranks stay in agreement."""

from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest

from engine import LLM, EngineDeadError, SamplingParams
from engine.contract import EngineError, Feature, StepResult
from engine.runtime.executors.executor import Executor, Pending
from engine.runtime.executors.rank import Rank
from engine.runtime.loop import StepLoop

from support.overlap import assert_overlap_changes_nothing
from support.plugins import NATIVE, install_plugin
from support.scheduling import make_scheduler

FROZEN = Path(__file__).parents[2] / "conformance/frozen/engine-frozen/src"
SMALL = {"max_num_seqs": 6, "max_num_batched_tokens": 32, "dtype": "float32"}


@pytest.mark.parametrize("platform", ["cpu", NATIVE, "frozen"])
def test_penalties_and_masks_overlap_on_a_thread(tiny_model, platform, plugin_folder, monkeypatch):
    if platform == "frozen":  # The template plugin of 1.0.
        monkeypatch.syspath_prepend(FROZEN)
        monkeypatch.setenv("FROZEN_PRETEND", "1")
        source = "from engine_frozen import *"
        install_plugin(plugin_folder, "frozen", source, distribution="frozen-shim")
    with LLM(tiny_model, platform=platform, **SMALL) as llm:
        assert_overlap_changes_nothing(llm, [0])


@pytest.mark.slow
def test_penalties_and_masks_overlap_in_processes(tiny_model):
    settings = {"distributed_executor_backend": "mp", "tensor_parallel_size": 2}
    with LLM(tiny_model, platform="cpu", **settings, **SMALL) as llm:
        assert_overlap_changes_nothing(llm, range(2))


def test_a_forward_pass_that_fails_ahead_of_its_sampling_is_not_sampled_from(
    tiny_model, monkeypatch
):
    forward = Rank.forward

    def failing(self, batch):
        if batch.carried_rows is not None:
            raise KeyError
        forward(self, batch)

    with LLM(tiny_model, platform="cpu") as llm:
        monkeypatch.setattr(Rank, "forward", failing)
        monkeypatch.setattr(Pending, "done", lambda _: False)
        with pytest.raises(EngineDeadError, match="KeyError"):
            llm.generate("a", SamplingParams(max_tokens=2, repetition_penalty=2, ignore_eos=True))


class Disagreeing:
    """A rank that chooses token 5, but its own after position 3."""

    def __init__(self, token):
        self.token = token

    def call(self, method, batch, sampling):
        tokens = np.where(batch.positions[batch.logit_rows] == 3, self.token, 5).astype(np.int32)
        (future := Future()).set_result(StepResult(token_ids=tokens))
        return future

    def check_alive(self):
        pass

    close = check_alive


@pytest.mark.parametrize("overlaps", [True, False])
def test_ranks_that_carry_different_tokens_fail_that_request_alone(tiny_llm, overlaps, monkeypatch):
    """Without overlap, each rank is fed the first one's token."""
    monkeypatch.setattr(Pending, "done", lambda _: False)
    scheduler = make_scheduler(features=frozenset([Feature.OVERLAP] if overlaps else []))
    loop, ends = StepLoop(scheduler, Executor([Disagreeing(t) for t in (5, 5, 6)])), SimpleQueue()
    intake, params = tiny_llm._engine.intake, SamplingParams(max_tokens=4)
    disputed, agreed = intake.request([1] * 3, params), intake.request([2] * 9, params)

    def listener(request, update):
        if isinstance(update, EngineError) or update.finish_reason:
            ends.put((request, update))

    loop.submit([disputed, agreed], listener)
    ended = dict(ends.get(timeout=60) for _ in range(2))
    loop.close()
    assert ("ranks sampled different tokens" in str(ended[disputed])) == overlaps
    assert disputed.output.outputs[0].token_ids == [5] * (1 if overlaps else 4)
    assert agreed.output.outputs[0].token_ids == [5] * 4
