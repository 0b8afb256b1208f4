"""Weights by name, checked against the model's shapes and read only when asked for."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Protocol

from engine._errors import ModelError
from engine.contract import Weight, WorkerConfig
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.stored import (
    checkpoint_fingerprint,
    mismatch,
    stored_files,
    stored_weights,
)

if TYPE_CHECKING:
    import torch

# Buffers that older checkpoints saved, and that are computed here.
_COMPUTED = ("rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", ".version")
# Extra heads that were trained beside the LM head. They change no logit.
OTHER_HEADS = ("v_head.", "value_head.", "score.", "multiple_choice_head.", "medusa_head.")
_COMPARED_VALUES = 1 << 22
# Drawing 8 billion numbers takes minutes, so larger dummy tensors repeat a pool of them. Its size
# is a prime, which starts each row of a matrix at another place in it.
_MAX_DRAWN_VALUES, _POOL_VALUES = 1 << 18, 1_048_573


class Checkpoint(Protocol):
    fingerprint: str

    def loading(self, quiet: bool, unused: tuple[str, ...] = ()) -> AbstractContextManager[None]:
        """Wraps a model build. It shows progress, and fails if a tensor was never taken.

        It ignores names that start with one of `unused`, after any `model.`. A multimodal
        checkpoint's `language_model.` is left out of every name.
        """

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Weight: ...

    def differ(self, name: str, other: str) -> bool:
        """Whether both tensors exist and are not equal."""

    def discard(self, name: str) -> None:
        """Marks this tensor as unused on purpose, if it exists."""


class StoredCheckpoint:
    def __init__(self, repository: Repository, config: WorkerConfig | None = None) -> None:
        """`config` says which formats stay packed, and what the others are dequantized to."""
        self.repository, self._config = repository, config
        self._files = stored_files(repository)
        self.fingerprint = checkpoint_fingerprint(repository, self._files)
        self._weights: dict[str, Weight] = {}

    @contextmanager
    def loading(self, quiet: bool, unused: tuple[str, ...] = ()) -> Iterator[None]:
        from tqdm.auto import tqdm

        def is_used(name: str) -> bool:
            return not _text_name(name).removeprefix("model.").startswith(unused)

        dequantizer = Dequantizer()
        if config := self._config:
            dequantizer = Dequantizer(config.dtype, config.capabilities.packed)
        weights, optional = stored_weights(self.repository, self._files, dequantizer, is_used)
        self._weights = {_text_name(name): item for name, item in weights.items() if is_used(name)}
        self._untaken = {
            name
            for name in self._weights
            if not name.endswith(_COMPUTED) and not name.startswith(OTHER_HEADS)
        } - set(map(_text_name, optional))
        if not quiet:
            dequantizer.log_expected_cost()
        # With `disable=None`, tqdm shows the bar only on a terminal.
        bar = partial(tqdm, disable=quiet or None)
        self._progress = bar(total=len(self._untaken), desc="Loading", unit="tensor")
        try:
            yield
        finally:
            self._progress.close()
            self._weights = {}
        if not quiet:
            dequantizer.log_unexpected_cost()
        if self._untaken:
            raise self.mismatch(
                f"have {len(self._untaken)} tensors that the model does not use, "
                f"such as {min(self._untaken)}"
            )

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._weights

    def take(self, name: str, *shape: int) -> Weight:
        if (weight := self._weights.get(self._stored_name(name))) is None:
            hint = " (for embeddings, add --runner pooling)" if name == "lm_head.weight" else ""
            raise self.mismatch(f"lack {name}{hint}")
        if weight.shape != shape:
            raise self.mismatch(f"have {name} as {list(weight.shape)}, not {list(shape)}")
        self.discard(name)
        return weight

    def discard(self, name: str) -> None:
        if (stored := self._stored_name(name)) in self._untaken:
            self._untaken.remove(stored)
            self._progress.update()

    def differ(self, name: str, other: str) -> bool:
        import torch

        a, b = (self._weights.get(self._stored_name(item)) for item in (name, other))
        if a is None or b is None or a is b:
            return False
        if a.shape != b.shape:
            return True
        # Read afresh for each slice, so that neither tensor is ever resident whole.
        size = _COMPARED_VALUES
        return any(
            not torch.equal(*(w.read().reshape(-1)[start : start + size].float() for w in (a, b)))
            for start in range(0, math.prod(a.shape), size)
        )

    def has_other_than(self, names: Iterable[str]) -> bool:
        return bool(self._untaken - {self._stored_name(name) for name in names})

    def discard_rest(self) -> None:
        self._untaken.clear()

    def _stored_name(self, name: str) -> str:
        # A model saved without its head lacks the first part, as in `transformer.wte.weight`.
        return name if name in self._weights else name.partition(".")[2]

    def mismatch(self, problem: str) -> ModelError:
        return mismatch(self.repository, problem)


def _text_name(name: str) -> str:
    return name.replace("language_model.", "", 1)


class DummyCheckpoint:
    """Random weights of any name, the same on every run and rank."""

    fingerprint = "dummy"

    def loading(self, quiet: bool, unused: tuple[str, ...] = ()) -> AbstractContextManager[None]:
        return nullcontext()

    def __contains__(self, name: str) -> bool:
        return True

    def differ(self, name: str, other: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Weight:
        def read() -> "torch.Tensor":
            seed = zlib.crc32(name.encode())
            is_small = math.prod(shape) <= _MAX_DRAWN_VALUES
            values = _random_values(shape, seed) if is_small else _from_pool(shape, seed)
            is_factor = len(shape) == 1 and name.endswith((".weight", "scale", "scalar"))
            return values + 1 if is_factor else values

        return Weight(name=name, shape=shape, read=read)

    def discard(self, name: str) -> None:
        pass


def _random_values(shape: tuple[int, ...], seed: int) -> "torch.Tensor":
    import torch

    generator = torch.Generator().manual_seed(seed)
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02, generator=generator)


@cache
def _pool_twice() -> "torch.Tensor":
    return _random_values((_POOL_VALUES,), 0).repeat(2)


def _from_pool(shape: tuple[int, ...], seed: int) -> "torch.Tensor":
    pool = _pool_twice()[seed % _POOL_VALUES :]
    values = pool.new_empty(shape)
    for part in values.view(-1).split(_POOL_VALUES):
        part.copy_(pool[: len(part)])
    return values
