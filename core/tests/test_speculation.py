import pytest

from engine import LLM, ConfigError, SamplingParams
from engine._speculation import SpeculativeConfig
from engine.scheduling.drafts import Drafter
from engine.scheduling.scheduler import Scheduler

NGRAM = {"method": "ngram", "num_speculative_tokens": 6, "prompt_lookup_min": 1}


@pytest.mark.parametrize("platform", ["cpu", "openvino"])
def test_guessing_saves_steps_and_changes_no_output(tiny_model, tiny_llm, platform, monkeypatch):
    # Leaning to a few tokens makes the random model repeat itself.
    common = {"max_tokens": 60, "ignore_eos": True, "logprobs": 1, "logit_bias": {40: 7, 41: 7}}
    params = [SamplingParams(temperature=0, **common), SamplingParams(seed=3, n=2, **common)]
    expected = tiny_llm.generate(["ab", "cd"], params)

    steps, update = [], Scheduler.update
    monkeypatch.setattr(Scheduler, "update", lambda *given: steps.append(1) or update(*given))
    with LLM(tiny_model, platform=platform, dtype="float32", speculative_config=NGRAM) as llm:
        found = [llm.generate(*pair)[0] for pair in zip(["ab", "cd"], params, strict=True)]
    assert len(steps) < 105
    for mine, theirs in zip(found, expected, strict=True):
        for output, wanted in zip(mine.outputs, theirs.outputs, strict=True):
            assert (output.token_ids, output.text) == (wanted.token_ids, wanted.text)
            assert output.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=0.01)


def test_speculation_changes_no_logprob_with_an_int8_cache(tiny_model, caplog):
    params = SamplingParams(seed=3, max_tokens=60, logprobs=0, logit_bias={40: 7, 41: 7})
    outputs = []
    for config in (None, NGRAM):
        settings = {"kv_cache_dtype": "int8", "speculative_config": config}
        with LLM(tiny_model, platform="openvino", **settings) as llm:
            outputs += llm.generate("ab", params)[0].outputs
    assert outputs[0] == outputs[1]
    assert caplog.text.count("Speculation is off") == 1


def test_it_drafts_what_followed_before():
    drafter = Drafter(SpeculativeConfig())
    assert drafter.propose([1, 2, 3, 4, 5, 6, 9, 2, 3], limit=8) == [4, 5, 6, 9, 2, 3, 4, 5]
    assert Drafter(SpeculativeConfig()).propose([1, 2, 3, 4], limit=8) == []


def test_it_backs_off_while_it_is_wrong_and_grows_while_right():
    drafter, tokens, drafted = Drafter(SpeculativeConfig()), [7, 7, 7], []
    for _ in range(200):
        if drafts := drafter.propose(tokens[drafter.seen :], limit=99):
            drafter.record(len(drafts), accepted=0)
            drafted.append(len(drafts))
        tokens.append(7)
    assert drafted == [8, 4, 2] + [1] * 8
    tokens += [7] * 32
    for _ in range(4):
        drafts = drafter.propose(tokens[drafter.seen :], limit=99)
        drafter.record(len(drafts), accepted=len(drafts))
    assert len(drafts) == 8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{method: ngram}", "must be a JSON object"),
        ({"method": "n-gram"}, "only ngram"),
        ({"method": "ngram", "model": "small"}, "model, which is not implemented"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 64"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        LLM("any", speculative_config=config)


def test_one_miss_only_halves_the_next_draft():
    drafter = Drafter(SpeculativeConfig())
    assert len(drafter.propose([7] * 3, limit=99)) == 8
    drafter.record(8, accepted=1)
    assert len(drafter.propose([7] * 2, limit=99)) == 4
