"""Seeded traffic that an `LLM` must answer alike with steps in turn and overlapped."""

import random

import pytest

from engine import SamplingParams
from engine.runtime.executors.executor import Pending

NEEDS_LAST_TOKEN = [
    {"repetition_penalty": 1.5},
    {"frequency_penalty": 2, "presence_penalty": -1, "min_tokens": 3},
    {"structured_outputs": {"regex": "[a-c]{3}-[0-9]{2,9}"}},
    {"allowed_token_ids": [64, 65, 66], "bad_words": ["ab", "cc"]},
]


def random_requests(seed):
    rng = random.Random(seed)
    prompts = [
        {"prompt_token_ids": rng.choices(range(256), k=rng.randint(1, 40))} for _ in range(10)
    ]
    return prompts, [
        SamplingParams(
            n=rng.randint(1, 2),
            seed=seed,
            max_tokens=rng.randint(3, 14),
            temperature=rng.choice([0, 1]),
            top_p=rng.choice([1, 0.8]),
            prompt_logprobs=rng.choice([None, None, 0]),
            **fields,
        )
        for fields in [*NEEDS_LAST_TOKEN, {}] * 2
    ]


def assert_overlap_changes_nothing(llm, seeds):
    scheduler, late = llm._engine.loop.scheduler, []
    late_sampling = scheduler.late_sampling
    for seed in seeds:
        outputs = []
        for overlaps in (False, True):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(scheduler, "_overlaps", overlaps and scheduler._overlaps)
                patch.setattr(
                    scheduler, "late_sampling", lambda s: late.append(1) or late_sampling(s)
                )
                # Else a quick worker would be done before the next step is scheduled.
                patch.setattr(Pending, "done", lambda _: False)
                results = llm.generate(*random_requests(seed), use_tqdm=False)
            outputs.append([[(o.token_ids, o.finish_reason) for o in r.outputs] for r in results])
        assert outputs[0] == outputs[1]
    assert len(late) > 5 * len(seeds)
