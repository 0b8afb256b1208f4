"""The shapes that are compiled: prefill takes one sequence, and decode one token of several."""

import re
from typing import NamedTuple

from engine.contract import Bucket, Config, ModelSpec, Option, Probe, Unsupported
from engine_neuron._memory import attention_bytes

# Past this, AWS's own stacks have used a flash-attention kernel, which this plugin lacks.
DEFAULT_CONTEXT = 8192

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


class _AutoSizes(NamedTuple):
    """A step copies the keys and values of every context, and scores them against every new token.
    The last two fields bound both, so buckets narrow as the context grows."""

    contexts: list[int]
    tokens: list[int]
    """All of them at the shortest context, and the last at the others."""
    batches: list[int]
    gathered_tokens: int
    scores: int
    """Of one layer, over a rank's heads."""


# The scores are those of 2048 x 2048 tokens in 16 heads, as in Llama-3.1-8B on two cores. AWS
# compiles that without a kernel.
_AUTO_ON_CHIP = _AutoSizes([1024, 8192, 32768], [128, 512], [1, 8, 32], 1 << 16, 1 << 26)
# Few and small: at every start, the CPU traces each bucket anew and runs it in full.
_AUTO_SIMULATED = _AutoSizes([512], [128], [4], 1 << 12, 1 << 22)
# Every prefill step sends this many rows of logits to the host, wanted or not.
_PREFILL_LOGIT_ROWS = 32
# An Inf2's or a Trn1's, for a core that is simulated or of an unknown kind.
_CORE_BYTES = 16 << 30


def buckets(model: ModelSpec, config: Config) -> tuple[Bucket, ...]:
    longest, step_tokens = config.max_model_len, config.max_num_batched_tokens
    auto = _AUTO_SIMULATED if config.simulate else _AUTO_ON_CHIP
    wanted = _sizes(config, "context_buckets") or [
        size for size in auto.contexts if 2 * size <= longest
    ]
    contexts = _clamped([*wanted, longest], longest)
    tokens, batches = _sizes(config, "token_buckets"), _sizes(config, "batch_buckets")
    heads, found = max((layer.heads for layer in model.layers), default=1), []
    for context in contexts:
        usual = auto.tokens if context == contexts[0] else auto.tokens[-1:]
        max_query_len = _floor_power_of_two(auto.scores // (heads * context))
        query_lens = tokens or _clamped(usual, max_query_len)
        for size in _clamped(query_lens, min(step_tokens, context)):
            # Mean pooling takes a row for each token.
            rows = size if model.output_size else min(size, _PREFILL_LOGIT_ROWS)
            found.append(Bucket(sequences=1, query_len=size, context_len=context, logit_rows=rows))
        max_batch = _floor_power_of_two(auto.gathered_tokens // context)
        counts = batches or _clamped(auto.batches, max_batch)
        for size in _clamped(counts, min(step_tokens, config.max_num_seqs)):
            found.append(Bucket(sequences=size, query_len=1, context_len=context, logit_rows=size))
    return tuple(dict.fromkeys(found))


def default_context(config: Config) -> int:
    return max([DEFAULT_CONTEXT, *_sizes(config, "context_buckets")])


def check_fit(buckets: tuple[Bucket, ...], model: ModelSpec, config: Config, probe: Probe) -> None:
    """Refuses only what is sure to fail, so it counts attention alone, at 16 bits."""
    memory = probe.devices[0].memory_bytes or _CORE_BYTES
    # The longer buckets may never be compiled: core first asks with the model's whole context.
    certain = [bucket for bucket in buckets if bucket.context_len <= DEFAULT_CONTEXT]
    minimal = Bucket(sequences=1, query_len=1, context_len=config.max_model_len, logit_rows=1)
    for bucket in (minimal, *certain):
        if (needed := attention_bytes(model, bucket, itemsize=2)) <= memory:
            continue
        remedy = "--max-model-len"
        if bucket.tokens > 1:
            option = "token_buckets" if bucket.query_len > 1 else "batch_buckets"
            remedy += f", or the sizes in --platform-option {option}"
        raise Unsupported(
            f"A step of {bucket.sequences} x {bucket.query_len} tokens at a context of "
            f"{bucket.context_len} needs {needed / 2**30:.0f} GiB for one layer's attention, and a "
            f"NeuronCore has {memory / 2**30:.0f}. Lower {remedy}."
        )


def _floor_power_of_two(limit: int) -> int:
    """The largest that is within the limit, or 1."""
    return 1 << max(limit.bit_length() - 1, 0)


def _clamped(sizes: list[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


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
