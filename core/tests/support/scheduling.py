"""A scheduler with no device behind it."""

from engine import SamplingParams
from engine.contract import CachePlan, Capabilities, StepResult
from engine.scheduling.budget import Limits
from engine.scheduling.cache import CacheManager
from engine.scheduling.prerequisites import Prerequisites
from engine.scheduling.prompt import Prompt
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence


def make_scheduler(
    max_num_seqs=256, blocks=20_000, hybrid=False, budget=1 << 17, needs=None, **capabilities
):
    more = {"group_blocks": (blocks,), "num_slots": 8} if hybrid else {}
    plan = CachePlan(num_blocks=blocks, **more)
    return Scheduler(
        Limits(
            max_num_seqs=max_num_seqs, max_num_batched_tokens=budget, max_logit_rows=max_num_seqs
        ),
        Capabilities(dtypes=("float32",), block_size=16, **capabilities),
        CacheManager(plan, 16, [None, 64] if hybrid else None, prefix_caching=True),
        vocab_size=1 << 20,
        prerequisites=needs and Prerequisites(needs),
    )


def add(scheduler, tokens, n=1, max_tokens=1, client=None, priority=0, **params):
    prompt = tokens if isinstance(tokens, Prompt) else Prompt(tokens)
    shared = {"prompt": prompt, "params": SamplingParams(**params), "stop_ids": {0}}
    shared |= {"max_tokens": max_tokens, "client": client, "priority": priority}
    sequences = [Sequence(**shared, seed=0) for _ in range(n)]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def complete(scheduler, step):
    """Each token is a new one."""
    scheduler.update(step, StepResult(token_ids=step.batch.context_lens + 1000))


def steps_until_done(scheduler, sequences):
    count, in_flight = 0, []
    while not all(sequence.finish_reason for sequence in sequences):
        if step := scheduler.schedule():
            in_flight.append(step)
            count += 1
        else:
            complete(scheduler, in_flight.pop(0))
    for step in in_flight:
        complete(scheduler, step)
    return count
