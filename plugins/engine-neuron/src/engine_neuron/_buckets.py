"""The shapes that are compiled: prefill takes one sequence, and decode one token of several."""

import re
from typing import NamedTuple

from engine.contract import Bucket, Config, Option, Unsupported

OPTIONS = {
    "context_buckets": Option(
        default="auto",
        help="Context lengths to compile for, as in 1024,4096. --max-model-len is always one.",
    ),
    "token_buckets": Option(
        default="auto", help="Prompt tokens a step to compile for, as in 128,512."
    ),
    "batch_buckets": Option(
        default="auto", help="Sequences a decode step to compile for, as in 1,8,32."
    ),
}


class _Automatic(NamedTuple):
    """A step copies the keys and values of every context, and scores them against every new token.
    The last two fields bound both, so buckets narrow as the context grows."""

    contexts: list[int]
    tokens: list[int]
    """All of them at the shortest context, and the last at the others."""
    batches: list[int]
    gathered_tokens: int
    scores_per_head: int


_ON_A_CHIP = _Automatic([1024, 8192, 65536], [128, 512], [1, 8, 32], 1 << 16, 1 << 23)
# Few and small: at every start, the CPU traces each bucket anew and runs it in full.
_SIMULATED = _Automatic([512], [128], [4], 1 << 12, 1 << 18)
# Every prefill step sends this many rows of logits to the host, wanted or not.
_PREFILL_LOGIT_ROWS = 32


def buckets(config: Config) -> tuple[Bucket, ...]:
    longest, step_tokens = config.max_model_len, config.max_num_batched_tokens
    auto = _SIMULATED if config.simulate else _ON_A_CHIP
    wanted = _sizes(config, "context_buckets") or [
        size for size in auto.contexts if 2 * size <= longest
    ]
    contexts = _at_most([*wanted, longest], longest)
    tokens, batches = _sizes(config, "token_buckets"), _sizes(config, "batch_buckets")
    found = []
    for context in contexts:
        usual = auto.tokens if context == contexts[0] else auto.tokens[-1:]
        query_lens = tokens or _at_most(usual, auto.scores_per_head // context)
        for size in _at_most(query_lens, min(step_tokens, context)):
            rows = min(size, _PREFILL_LOGIT_ROWS)
            found.append(Bucket(sequences=1, query_len=size, context_len=context, logit_rows=rows))
        counts = batches or _at_most(auto.batches, auto.gathered_tokens // context)
        for size in _at_most(counts, min(step_tokens, config.max_num_seqs)):
            found.append(Bucket(sequences=size, query_len=1, context_len=context, logit_rows=size))
    return tuple(dict.fromkeys(found))


def _at_most(sizes: list[int], limit: int) -> list[int]:
    return sorted({min(size, max(limit, 1)) for size in sizes})


def _sizes(config: Config, name: str) -> list[int]:
    """Empty for `auto`."""
    text = config.options.get(name, "auto").strip()
    if text == "auto":
        return []
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[1-9][0-9]{0,8}", part) for part in parts):
        raise Unsupported(
            f"--platform-option {name} takes auto, or positive whole numbers with commas between "
            f"them, as in {name}=8,32. It got {text!r}."
        )
    return [int(part) for part in parts]
