"""Stand-ins for adapters and images, whose loads and encodings end when a test says so."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.contract import EngineError
from engine.scheduling.images import PromptImage, PromptImages

IMAGE_TOKEN = 5


@dataclass(frozen=True)
class FakeAdapter:
    digest: bytes


class Background:
    """An adapter or an image whose digest is `bad` fails."""

    def __init__(self):
        self.slots, self.loads, self.encodings, self._pending = {}, [], [], []
        self.slots_in_use = set

    @property
    def is_busy(self):
        return bool(self._pending)

    def load(self, slot, adapter):
        assert slot not in self.slots_in_use(), "a slot is loaded under a step"
        self.slots[slot] = None
        self.loads.append((slot, adapter.digest))
        return self._start(adapter.digest, partial(self.slots.__setitem__, slot, adapter))

    def image(self, digest, positions, bidirectional=False):
        def encode():
            rows = np.array([[digest[0], row] for row in range(len(positions))], np.float32)
            self.encodings.append(future := self._start(digest, lambda: rows))
            return future

        spans = (range(positions[0], positions[-1] + 1),) if bidirectional else ()
        positions = np.array(positions, np.int32)
        return PromptImage(
            digest=digest, positions=positions, bidirectional_spans=spans, encode=encode
        )

    def finish(self, index=0):
        future, digest, result = self._pending.pop(index % len(self._pending))
        if not future.cancelled():
            failure = EngineError("It is bad.") if digest == b"bad" else None
            future.set_exception(failure) if failure else future.set_result(result())

    def finish_all(self):
        while self.is_busy:
            self.finish()

    def _start(self, digest, result):
        self._pending.append((future := Future(), digest, result))
        return future


def with_images(background, rng, tokens, runs, longest_span, moves_rope):
    """Puts a random image on each run that the tokens hold. All images have the same tokens."""
    images, steps = [], np.ones(len(tokens), np.int32)
    for run in (run for run in runs if run.stop <= len(tokens)):
        tokens[run.start : run.stop] = [IMAGE_TOKEN] * len(run)
        digest = rng.choice([b"x"] * 12 + [b"y"] * 5 + [b"bad"])
        # Some have text between their rows.
        positions = [p for p in run if len(run) < 5 or p != run.start + 2]
        images.append(background.image(digest, positions, len(run) <= longest_span))
        steps[run.start : run.stop - 1] = 0
    if not images:
        return None
    rope = {"rope_positions": steps.cumsum(dtype=np.int32) - steps} if moves_rope else {}
    delta = int(steps.sum()) - len(steps) if moves_rope else 0
    return PromptImages(images=tuple(images), rope_delta=delta, **rope)
