"""A prompt's images, as the scheduler sees them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptImage:
    digest: bytes
    """Of the image's content. Its tokens are alike for all images, so the prefix cache needs it."""
    positions: NDArray[np.int32]
    """Ascending: the prompt's tokens that take a row of its embeddings. Text may lie between."""
    bidirectional_spans: tuple[range, ...]
    """Runs of tokens that all attend to each other, so that no chunk may end within one."""
    encode: Callable[[], Future[NDArray[np.float32]]]
    """Returns at once. The result is `[len(positions), input_size]`, or an `EngineError`.

    It can be 100 MB, so it is asked for when the prompt is about to run. Each call gives a future
    of its own, which may be cancelled."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptImages:
    images: tuple[PromptImage, ...]
    rope_positions: NDArray[np.int32] | None = None
    """With M-RoPE, where an image takes fewer positions than tokens: each prompt token's."""
    rope_delta: int = 0
    """What to add to the position of a token after the prompt. It is not positive."""
