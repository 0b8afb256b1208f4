"""Runs sequences through a worker as core would: prompts in chunks, then decode steps together."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.contract import CachePlan, ModelSource, PlatformInterface, Worker, WorkerConfig
from engine_conformance._model._prompts import DECODES
from engine_conformance._running._batches import (
    Chunk,
    Text,
    batch_of,
    fits,
    group_windows,
    sampling_of,
    steps,
)
from engine_conformance._running._reference import Array
from engine_conformance._running._verdicts import require

# Of a prompt's chunk. A row of a real vocabulary is up to a megabyte.
_MOST_ROWS = 16


class Row(NamedTuple):
    """What a worker made of one position."""

    token_id: int
    top_ids: Array
    top_logprobs: Array


@dataclass
class Answer:
    prompt_len: int
    tokens: list[int]
    """The prompt, and then the input of each decode step."""
    rows: dict[int, Row] = field(default_factory=dict)
    """By position."""


@dataclass(frozen=True)
class Loaded:
    worker: Worker
    config: WorkerConfig
    texts: list[Text]
    """Each with blocks and a slot of its own."""


@contextmanager
def loaded(
    platform: PlatformInterface,
    config: WorkerConfig,
    source: ModelSource,
    sequences: Sequence[list[int]],
) -> Iterator[Loaded]:
    """A worker with room for these. Its cache folder may hold all weights, and so is deleted."""
    size, groups = config.capabilities.block_size, len(group_windows(config.model))
    counts = [-(-len(tokens) // size) for tokens in sequences]
    blocks = 1 + max(sum(counts), -(-config.max_model_len // size))
    random, states = np.random.default_rng(0), bool(config.model.states)
    free = [random.permutation(range(1, blocks)).tolist() for _ in range(groups)]
    texts = []
    for index, (tokens, count) in enumerate(zip(sequences, counts, strict=True)):
        first, *others = ([pool.pop() for _ in range(count)] for pool in free)
        texts.append(Text(tokens, first, group_blocks=others, slot=(1 + index) * states))
    plan = CachePlan(
        num_blocks=blocks,
        group_blocks=(blocks,) * (groups - 1),
        num_slots=(1 + len(texts)) * states,
    )
    with tempfile.TemporaryDirectory(dir=config.cache_dir, ignore_cleanup_errors=True) as folder:
        worker = platform.create_worker(replace(config, cache_dir=Path(folder, "cache")))
        try:
            worker.load(source)
            worker.allocate(plan)
            yield Loaded(worker, config, texts)
        finally:
            with suppress(Exception):  # `worker.close` reports an error in this.
                worker.close()


def generate(
    platform: PlatformInterface,
    config: WorkerConfig,
    source: ModelSource,
    prompts: Sequence[list[int]],
    top_logprobs: int,
) -> list[Answer]:
    """Greedy answers, with logprobs for them and for the end of each chunk of the prompts."""
    answers = [Answer(len(prompt), [*prompt, *[0] * DECODES]) for prompt in prompts]
    with loaded(platform, config, source, [answer.tokens for answer in answers]) as ready:
        by_text = dict(zip(ready.texts, answers, strict=True))
        for chunks in _schedule(ready, lambda text: _MOST_ROWS):
            for text, position, row in _step(ready, chunks, top_logprobs):
                answer = by_text[text]
                answer.rows[position] = row
                if answer.prompt_len <= position + 1 < len(answer.tokens):
                    answer.tokens[position + 1] = row.token_id
    return answers


def replay(
    platform: PlatformInterface,
    config: WorkerConfig,
    source: ModelSource,
    answers: Sequence[Answer],
    watched: int,
) -> dict[int, Array]:
    """The same steps again. It gives all logprobs of one sequence, at as many positions as fit."""
    width, found = config.model.vocab_size, {}
    with loaded(platform, config, source, [answer.tokens for answer in answers]) as ready:
        wanted = ready.texts[watched]
        for chunks in _schedule(ready, lambda text: len(text.tokens) if text is wanted else 1):
            for text, position, row in _step(ready, chunks, width):
                if text is wanted:
                    found[position] = np.full(width, np.nan, np.float32)
                    found[position][row.top_ids] = row.top_logprobs
    return found


def _schedule(ready: Loaded, wanted_rows: Callable[[Text], int]) -> Iterator[list[Chunk]]:
    """Which tokens share a step does not depend on the rows, so a replay has the same steps."""
    for left in range(DECODES, -1, -1):
        for planned in steps(ready.config, {text: len(text.tokens) - left for text in ready.texts}):
            chunks = [chunk._replace(rows=1) for chunk in planned]
            for i, chunk in enumerate(planned):
                counts = range(min(chunk.length, wanted_rows(chunk.text)), 0, -1)
                grown = ([*chunks[:i], chunk._replace(rows=n), *chunks[i + 1 :]] for n in counts)
                chunks = next(step for step in grown if fits(ready.config, step))
            yield chunks


def _step(ready: Loaded, chunks: Sequence[Chunk], top: int) -> list[tuple[Text, int, Row]]:
    places = [(c.text, c.text.done + i) for c in chunks for i in range(c.length - c.rows, c.length)]
    ready.worker.forward(batch_of(chunks, ready.config))
    result = ready.worker.sample(sampling_of([{}] * len(places), top_logprobs=top)).result()
    for chunk in chunks:
        chunk.text.done += chunk.length
    expected, ids, logprobs = (len(places), top), result.top_ids, result.top_logprobs
    shapes = getattr(ids, "shape", None), getattr(logprobs, "shape", None)
    require(shapes == (expected,) * 2, f"top_ids and top_logprobs of shape {expected}", shapes)
    assert ids is not None and logprobs is not None
    every, size = np.append(ids, result.token_ids), ready.config.model.vocab_size
    outside = every[(every < 0) | (every >= size)]
    require(not outside.size, f"token ids from 0 to {size - 1}", outside[:4])
    rows = map(Row, result.token_ids.tolist(), ids.copy(), logprobs.copy())
    return [(*place, row) for place, row in zip(places, rows, strict=True)]
