"""Builds batches that obey a platform's capabilities, as the scheduler's do."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.contract import SCRATCH_BLOCK, Batch, Feature, ModelSpec, Sampling, WorkerConfig
from engine_conformance._running._assertions import require
from engine_conformance._running._cases._seq_inputs import SeqInputs
from engine_conformance._running._reference import Array

_MAX_MISSES = 8
"""A step counts as full once so many sequences have not fitted."""


@dataclass(eq=False)
class Seq:
    """A sequence, its KV blocks, and the logits that the worker gave for it."""

    tokens: list[int]
    blocks: list[int]
    done: int = 0
    """How many of its tokens are in the cache."""
    logits: dict[int, Array] = field(default_factory=dict)
    """By position."""
    group_blocks: list[list[int]] = field(default_factory=list)
    """For the cache groups from 1 on."""
    slot: int = 0
    """Where its recurrent state is."""
    next_slot: int | None = None
    """Where the next step leaves that state, if elsewhere."""
    rope_offset: int = 0
    inputs: SeqInputs = field(default_factory=SeqInputs)

    @property
    def tables(self) -> list[list[int]]:
        """Its blocks in each cache group."""
        return [self.blocks, *self.group_blocks]

    @property
    def write_slot(self) -> int:
        return self.slot if self.next_slot is None else self.next_slot


class Chunk(NamedTuple):
    """The next `length` tokens of a sequence. The last `rows` of them give logits."""

    seq: Seq
    length: int
    rows: int = 1


def steps(
    config: WorkerConfig, ends: dict[Seq, int], every_row: bool = False
) -> Iterator[list[Chunk]]:
    """Schedules each sequence up to its end in few steps, with as many rows of logits as fit."""
    while pending := [seq for seq, end in ends.items() if seq.done < end]:
        chunks: list[Chunk] = []
        misses = 0
        for seq in pending:
            grown = _largest(config, ends[seq] - seq.done, partial(_with, chunks, seq, every_row))
            chunks, misses = grown or chunks, misses + (not grown)
            if misses > _MAX_MISSES:
                break
        require(chunks, "a bucket for each length up to max_model_len", config.capabilities.buckets)
        share = -(-config.max_logit_rows // len(chunks))
        for i, chunk in enumerate(chunks):
            if (most := min(chunk.length, share)) > chunk.rows:
                chunks = _largest(config, most, partial(_with_rows, chunks, i)) or chunks
        yield chunks


def _with(chunks: list[Chunk], seq: Seq, every_row: bool, length: int) -> list[Chunk]:
    return [*chunks, Chunk(seq, length, length if every_row else 1)]


def _with_rows(chunks: list[Chunk], index: int, rows: int) -> list[Chunk]:
    return [*chunks[:index], chunks[index]._replace(rows=rows), *chunks[index + 1 :]]


def _largest(
    config: WorkerConfig, most: int, step_of: Callable[[int], list[Chunk]]
) -> list[Chunk] | None:
    """The step for the largest number that fits. 1 is tried apart: it may count as a decode."""
    fitting = bisect_left(range(2, most + 1), True, key=lambda n: not fits(config, step_of(n)))
    step = step_of(1 + fitting)
    return step if fitting or fits(config, step) else None


def fits(config: WorkerConfig, chunks: Sequence[Chunk]) -> bool:
    capabilities, lengths = config.capabilities, [chunk.length for chunk in chunks]
    rows = sum(chunk.rows for chunk in chunks)
    context = max(chunk.seq.done + chunk.length for chunk in chunks)
    in_a_bucket = any(
        len(chunks) <= bucket.sequences
        and max(lengths) <= bucket.query_len
        and context <= bucket.context_len
        and rows <= bucket.logit_rows
        for bucket in capabilities.buckets
    )
    return (
        len(chunks) <= config.max_num_seqs
        and sum(lengths) <= config.max_num_batched_tokens
        and rows <= config.max_logit_rows
        and (capabilities.mixed_batches or min(lengths) > 1 or max(lengths) == 1)
        and (in_a_bucket or not capabilities.static_shapes)
    )


def group_windows(model: ModelSpec) -> list[int | None]:
    """For each cache group, the window before which core frees its blocks."""
    if Feature.CACHE_GROUPS not in model.requires:
        return [None]
    windows = {layer.cache_group: layer.window for layer in model.layers}
    return [windows[group] for group in range(len(windows))]


def batch_of(chunks: Sequence[Chunk], config: WorkerConfig) -> Batch:
    spans = [range(seq.done, seq.done + length) for seq, length, _ in chunks]
    starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
    seqs, states = [chunk.seq for chunk in chunks], config.model.states
    positions = _ints([position for span in spans for position in span])
    offsets = _ints([c.seq.rope_offset for c in chunks for _ in range(c.length)])
    tables = [
        _block_tables(chunks, config.capabilities.block_size, group, window)
        for group, window in enumerate(group_windows(config.model))
    ]
    return Batch(
        token_ids=_ints(
            [c.seq.tokens[p] for c, span in zip(chunks, spans, strict=True) for p in span]
        ),
        positions=positions,
        query_start=starts,
        past_lens=_ints([span.start for span in spans]),
        block_tables=tables[0],
        logit_rows=_ints(
            [i for c, end in zip(chunks, starts[1:], strict=True) for i in range(end - c.rows, end)]
        ),
        group_tables=tuple(tables[1:]),
        rope_positions=positions + offsets if offsets.any() else None,
        read_slots=_ints([seq.slot for seq in seqs]) if states else None,
        write_slots=_ints([seq.write_slot for seq in seqs]) if states else None,
        **_optional_fields([seq.inputs for seq in seqs], spans),
    )


def _optional_fields(inputs: Sequence[SeqInputs], spans: Sequence[range]) -> dict[str, Array]:
    """The optional fields of `Batch` that differ from their defaults."""
    fields, ends = {}, []
    for own, span in zip(inputs, spans, strict=True):
        own.cut_at(span)
        ends += own.ends_at(span)
    if ends != [position + 1 for span in spans for position in span]:
        fields["attention_ends"] = _ints(ends)
    given = [own.embeddings.get(p) for own, span in zip(inputs, spans, strict=True) for p in span]
    if rows := {index: row for index, row in enumerate(given) if row is not None}:
        fields["embedding_rows"] = _ints(list(rows))
        fields["input_embeddings"] = np.stack(list(rows.values()))
    if any(slots := [own.lora_slot for own in inputs]):
        fields["lora_slots"] = _ints(slots)
    return fields


def _block_tables(chunks: Sequence[Chunk], size: int, group: int, window: int | None) -> Array:
    counts = [-(-(chunk.seq.done + chunk.length) // size) for chunk in chunks]
    tables = np.full((len(chunks), max(counts)), SCRATCH_BLOCK, np.int32)
    for table, (seq, _, _), count in zip(tables, chunks, counts, strict=True):
        freed = max(0, seq.done - window + 1) // size if window else 0
        table[freed:count] = seq.tables[group][freed:count]
    return tables


def sampling_of(
    rows: Sequence[dict[str, Any]], top_logprobs: int | None = None, vocab: int = 0
) -> Sampling:
    """Each row names the fields of `Sampling` in which it is not greedy, or has an `adjustment`."""

    def column(name: str, default: float, dtype: Any) -> Array:
        return np.array([row.get(name, default) for row in rows], dtype)

    return Sampling(
        temperature=column("temperature", 0, np.float32),
        min_p=column("min_p", 0, np.float32),
        top_k=column("top_k", 0, np.int32),
        top_p=column("top_p", 1, np.float32),
        seeds=column("seed", 0, np.uint64),
        forced_ids=column("forced_id", -1, np.int32),
        adjustments=tuple(
            row["adjustment"](i, vocab) for i, row in enumerate(rows) if "adjustment" in row
        ),
        top_logprobs=top_logprobs,
    )


def _ints(values: Sequence[Any]) -> Array:
    return np.array(values, np.int32)
