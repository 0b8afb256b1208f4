"""The embeddings of prompts' images: when they are asked for, and how they join a batch."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from engine.contract import Batch
from engine.scheduling.budget import Chunk
from engine.scheduling.images import PromptImage, PromptImages
from engine.scheduling.prerequisites import Outcome, Wake
from engine.scheduling.sequence import Sequence
from engine.scheduling.waiting import WaitingQueue

# One image's embeddings can take 100 MB, so only this many waiting sequences have theirs.
_ENCODED_AHEAD = 4


class ImageEmbeddings:
    """A `Prerequisite`. An image's embeddings are kept until its last token is in a step."""

    def __init__(self, ahead: int = _ENCODED_AHEAD) -> None:
        self._max_ahead = ahead
        self._futures: dict[Sequence, dict[PromptImage, Future[NDArray[np.float32]]]] = {}
        self._starts: dict[Sequence, int] = {}
        """For each suspended sequence: the length of its prefix hit."""
        self._queue = WaitingQueue()
        """Shares the encoder fairly among clients. Those in `_ahead` count as running."""
        self._ahead: dict[Sequence, None] = {}

    def must_wait(self, sequence: Sequence, start: int) -> bool:
        if sequence.prompt.images is None:
            return False
        if all(image in self._futures.get(sequence, ()) for image in _needed(sequence, start)):
            return False
        self._starts[sequence] = start
        if sequence not in self._ahead:
            self._queue.add(sequence)
        return True

    def poll(self, wake: Wake) -> list[Outcome]:
        while self._queue and len(self._ahead) < self._max_ahead:
            self._queue.take(sequence := self._queue.peek())
            self._ahead[sequence] = None
        outcomes: list[Outcome] = []
        for sequence in filter(self._starts.__contains__, self._ahead):
            futures = self._futures.setdefault(sequence, {})
            for image in _needed(sequence, self._starts[sequence]):
                if image not in futures:
                    futures[image] = image.encode()
                    futures[image].add_done_callback(wake)
            errors = [future.exception() for future in futures.values() if future.done()]
            if (error := next(filter(None, errors), None)) or len(errors) == len(futures):
                outcomes.append((sequence, error))
                del self._starts[sequence]
        return outcomes

    def admit(self, sequence: Sequence) -> None:
        if sequence in self._ahead:
            del self._ahead[sequence]
            self._queue.count_stopped(sequence)

    def add_to(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        with_images = [(i, c, s) for i, c in enumerate(chunks) if (s := c.sequence.prompt.images)]
        if not with_images:
            return batch
        rope = (batch.positions if batch.rope_positions is None else batch.rope_positions).copy()
        ends, rows, embeddings = batch.positions + 1, [], []
        moves_rope = is_bidirectional = False
        for index, (sequence, start, end, *_), images in with_images:
            first = int(batch.query_start[index])
            own = slice(first, first + end - start)
            if images.rope_positions is not None:
                moves_rope = True
                _move_rope(rope[own], images, start)
            if start >= sequence.prompt_len:
                continue
            for span in sequence.prompt.spans:
                if start <= span.start < end:
                    is_bidirectional = True
                    ends[own][span.start - start : span.stop - start] = span.stop
            for image, future in list(self._futures.get(sequence, {}).items()):
                low, high = np.searchsorted(image.positions, (start, end))
                if low < high:
                    rows.append(image.positions[low:high] + (first - start))
                    embeddings.append(future.result()[low:high])
                if high == len(image.positions):
                    del self._futures[sequence][image]
        in_order = sorted(range(len(rows)), key=lambda part: rows[part][0])
        return replace(
            batch,
            rope_positions=rope if moves_rope else batch.rope_positions,
            attention_ends=ends if is_bidirectional else None,
            embedding_rows=np.concatenate([rows[i] for i in in_order]) if rows else None,
            input_embeddings=np.concatenate([embeddings[i] for i in in_order]) if rows else None,
        )

    def release(self, sequence: Sequence) -> None:
        if self._starts.pop(sequence, None) is not None and sequence not in self._ahead:
            self._queue.remove(sequence)
        self.admit(sequence)
        for future in self._futures.pop(sequence, {}).values():
            future.cancel()


def _needed(sequence: Sequence, start: int) -> list[PromptImage]:
    assert sequence.prompt.images is not None
    return [image for image in sequence.prompt.images.images if image.positions[-1] >= start]


def _move_rope(rope: NDArray[np.int32], images: PromptImages, start: int) -> None:
    """Applies M-RoPE's positions as differences, which keeps LongRoPE's offset."""
    assert images.rope_positions is not None
    own = images.rope_positions[start : start + len(rope)]
    if count := len(own):
        rope[:count] += own
        rope[:count] -= np.arange(start, start + count, dtype=np.int32)
    rope[count:] += images.rope_delta
