"""Runs sequences through a worker as core would: prompts in chunks, then decode steps together."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.contract import CachePlan, ModelSource, PlatformInterface, Worker, WorkerConfig
from engine_conformance._real_model._prompts import DECODES
from engine_conformance._running._assertions import require
from engine_conformance._running._fixtures._batches import (
    Chunk,
    Seq,
    batch_of,
    fits,
    group_windows,
    sampling_of,
    steps,
)
from engine_conformance._running._reference import Array

# Rows of logits for each chunk of a prompt. A row of a real vocabulary is up to a megabyte.
_MAX_ROWS = 16


class Row(NamedTuple):
    """What a worker returned for one position."""

    token_id: int
    top_ids: Array
    top_logprobs: Array


@dataclass
class SeqResult:
    prompt_len: int
    tokens: list[int]
    """The prompt, and then the input of each decode step."""
    rows: dict[int, Row] = field(default_factory=dict)
    """By position."""


@dataclass(frozen=True)
class Loaded:
    worker: Worker
    config: WorkerConfig
    seqs: list[Seq]
    """Each with blocks and a slot of its own."""


@contextmanager
def loaded(
    platform: PlatformInterface,
    config: WorkerConfig,
    source: ModelSource,
    sequences: Sequence[list[int]],
) -> Iterator[Loaded]:
    """A worker whose KV cache holds these. Its cache folder is deleted: it may be large."""
    size, groups = config.capabilities.block_size, len(group_windows(config.model))
    counts = [-(-len(tokens) // size) for tokens in sequences]
    blocks = 1 + max(sum(counts), -(-config.max_model_len // size))
    random, states = np.random.default_rng(0), bool(config.model.states)
    free = [random.permutation(range(1, blocks)).tolist() for _ in range(groups)]
    seqs = []
    for index, (tokens, count) in enumerate(zip(sequences, counts, strict=True)):
        first, *others = ([pool.pop() for _ in range(count)] for pool in free)
        seqs.append(Seq(tokens, first, group_blocks=others, slot=(1 + index) * states))
    plan = CachePlan(
        num_blocks=blocks,
        group_blocks=(blocks,) * (groups - 1),
        num_slots=(1 + len(seqs)) * states,
    )
    with tempfile.TemporaryDirectory(dir=config.cache_dir, ignore_cleanup_errors=True) as folder:
        worker = platform.create_worker(replace(config, cache_dir=Path(folder, "cache")))
        try:
            worker.load(source)
            worker.allocate(plan)
            yield Loaded(worker, config, seqs)
        finally:
            with suppress(Exception):  # `worker.close` reports an error in this.
                worker.close()


def generate(
    platform: PlatformInterface,
    config: WorkerConfig,
    source: ModelSource,
    prompts: Sequence[list[int]],
    top_logprobs: int,
) -> list[SeqResult]:
    """Greedy continuations, with logprobs for them and for the end of each chunk of the prompts."""
    results = [SeqResult(len(prompt), [*prompt, *[0] * DECODES]) for prompt in prompts]
    with loaded(platform, config, source, [result.tokens for result in results]) as ready:
        by_seq = dict(zip(ready.seqs, results, strict=True))
        for chunks in _schedule(ready, lambda seq: _MAX_ROWS):
            for seq, position, row in _step(ready, chunks, top_logprobs):
                result = by_seq[seq]
                result.rows[position] = row
                if result.prompt_len <= position + 1 < len(result.tokens):
                    result.tokens[position + 1] = row.token_id
    return results


def replay(
    platform: PlatformInterface,
    config: WorkerConfig,
    source: ModelSource,
    results: Sequence[SeqResult],
    watched: int,
) -> dict[int, Array]:
    """The same steps again. It gives all logprobs of one sequence, at as many positions as fit."""
    width, found = config.model.vocab_size, {}
    with loaded(platform, config, source, [result.tokens for result in results]) as ready:
        wanted = ready.seqs[watched]
        for chunks in _schedule(ready, lambda seq: len(seq.tokens) if seq is wanted else 1):
            for seq, position, row in _step(ready, chunks, width):
                if seq is wanted:
                    found[position] = np.full(width, np.nan, np.float32)
                    found[position][row.top_ids] = row.top_logprobs
    return found


def _schedule(ready: Loaded, wanted_rows: Callable[[Seq], int]) -> Iterator[list[Chunk]]:
    """Which tokens share a step does not depend on the rows, so a replay has the same steps."""
    for left in range(DECODES, -1, -1):
        for planned in steps(ready.config, {seq: len(seq.tokens) - left for seq in ready.seqs}):
            chunks = [chunk._replace(rows=1) for chunk in planned]
            for i, chunk in enumerate(planned):
                counts = range(min(chunk.length, wanted_rows(chunk.seq)), 0, -1)
                grown = ([*chunks[:i], chunk._replace(rows=n), *chunks[i + 1 :]] for n in counts)
                chunks = next(step for step in grown if fits(ready.config, step))
            yield chunks


def _step(ready: Loaded, chunks: Sequence[Chunk], top: int) -> list[tuple[Seq, int, Row]]:
    places = [(c.seq, c.seq.done + i) for c in chunks for i in range(c.length - c.rows, c.length)]
    ready.worker.forward(batch_of(chunks, ready.config))
    result = ready.worker.sample(sampling_of([{}] * len(places), top_logprobs=top)).result()
    for chunk in chunks:
        chunk.seq.done += chunk.length
    expected, ids, logprobs = (len(places), top), result.top_ids, result.top_logprobs
    shapes = getattr(ids, "shape", None), getattr(logprobs, "shape", None)
    require(shapes == (expected,) * 2, f"top_ids and top_logprobs of shape {expected}", shapes)
    assert ids is not None and logprobs is not None
    every, size = np.append(ids, result.token_ids), ready.config.model.vocab_size
    outside = every[(every < 0) | (every >= size)]
    require(not outside.size, f"token ids from 0 to {size - 1}", outside[:4])
    rows = map(Row, result.token_ids.tolist(), ids.copy(), logprobs.copy())
    return [(*place, row) for place, row in zip(places, rows, strict=True)]
