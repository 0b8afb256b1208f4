"""The sequences that a model is checked on."""

from collections.abc import Callable, Sequence

import numpy as np

from engine_conformance._core_models import Definition

DECODES = 8
"""Decode steps after each prompt."""
_SHORT = (2, 5, 9, 16, 17, 31, 33, 47, 70)
_LONG = 300
_WIDEST_WINDOW = 1024
_SENTENCES = (
    "The capital of Germany is Berlin, and the longest river of France is the Loire.",
    "Photosynthesis turns sunlight, water and carbon dioxide into glucose and oxygen.",
    "def mean(values): return sum(values) / len(values)  # raises ZeroDivisionError if empty",
    "In 1969, two astronauts walked on the Moon while a third waited in orbit.",
    "Preheat the oven to 180 degrees, whisk the eggs with sugar, and fold in the flour.",
    "The lighthouse keeper climbed the stairs each evening, counting all 214 of them.",
    "Question: what is 17 times 23? Answer: 17 times 20 is 340, and 51 more makes 391.",
    "Der Zug nach Zürich fährt um halb acht von Gleis neun ab.",
    "A prime number has exactly two divisors; Euclid proved that there are infinitely many.",
    "Dear customer, your parcel has left our warehouse and should arrive on Thursday.",
)


def prompt_lengths(model: Definition) -> list[int]:
    """The longest passes 256 tokens, and each window that is not too wide to be quick."""
    windows = [x.window for x in model.spec.layers if x.window and x.window <= _WIDEST_WINDOW]
    longest = max([_LONG, *(window + 40 for window in windows)])
    return [min(length, model.max_positions - DECODES - 1) for length in (*_SHORT, longest)]


def random_ids(lengths: Sequence[int], vocab_size: int) -> list[list[int]]:
    random = np.random.default_rng(0)
    prompts: list[list[int]] = [random.integers(vocab_size, size=n).tolist() for n in lengths]
    prompts[-1][-2:] = 0, vocab_size - 1
    return prompts


def real_text(lengths: Sequence[int], encode: Callable[[str], list[int]]) -> list[list[int]]:
    """Each begins with another sentence, so that sequences that get mixed up differ."""
    prompts = []
    for first, length in enumerate(lengths):
        sentences = (_SENTENCES[(first + n) % len(_SENTENCES)] for n in range(1 + length // 8))
        prompts.append(encode(" ".join(sentences))[:length])
    return prompts
