"""The pooling settings of a model, as plain data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""sentence-transformers' names."""
Function = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid", "softmax", "normalize"]


@dataclass(frozen=True, kw_only=True)
class Dense:
    """A module of sentence-transformers, whose weights are in a folder of their own."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: Function
    residual: bool


@dataclass(frozen=True, kw_only=True)
class LayerNorm:
    folder: str
    width: int


@dataclass(frozen=True)
class Difference:
    """`logits[1] - logits[0]`, as for "yes" against "no"."""


Module = Dense | LayerNorm | Difference | Function


@dataclass(frozen=True, kw_only=True)
class Pooler:
    task: Literal["embed", "classify"]
    """A cross-encoder is a classifier with one label."""
    size: int
    """The width of the result."""
    modes: tuple[Mode, ...]
    """Their results are concatenated."""
    modules: tuple[Module, ...] = ()
    """Applied in order to each pooled vector."""
    activation: Function = "identity"
    """The model's final activation or normalization."""
    activated: bool | None = None
    """`use_activation`, unless a request says otherwise."""
    labels: tuple[str, ...] = ()
    dimensions: int | None = None
    """An embedding is cut to this unless a request says otherwise."""
    bidirectional: bool = False
    second_segment_at: int | None = None
    """With token types: the second text of a pair has this added to its `rope_positions`."""
    prompts: tuple[tuple[str, str], ...] = ()
    """Prompt names, each with the text that is put before an input."""
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    text_format: Literal["plain", "joined", "chat", "structured_chat"] = "plain"
    """With `joined`, a pair is one text. With the others, every input goes through the chat
    template, where a message's content is a text or a list of parts."""
    template_variables: tuple[tuple[str, object], ...] = ()
    pad_id: int | None = None
    """A decoder's classifier reads the last token that is not this one."""

    @property
    def whole(self) -> bool:
        """Whether an input has to run in one step, with no part of it from the prefix cache."""
        return self.bidirectional or self.modes != ("lasttoken",)

    @property
    def every_row(self) -> bool:
        """Whether a step may ask for as many rows as it has tokens. If not, two for each input."""
        return not {"cls", "lasttoken"}.issuperset(self.modes)

    def rows(self, length: int, first: int = 0) -> Sequence[int]:
        """The positions whose rows `pool` needs, of an input that is pooled from `first` on."""
        last = length - 1
        if self.every_row:
            return range(first, length)
        return (first, last) if "cls" in self.modes and first < last else (last,)

    def finish(
        self, vectors: Vectors, dimensions: int | None = None, use_activation: bool | None = None
    ) -> Vectors:
        """Truncates and activates the results of `pool`: one vector, or several as rows."""
        return apply(self.last_step(use_activation), vectors[..., : dimensions or self.dimensions])

    def last_step(self, use_activation: bool | None = None) -> Function:
        wanted = self.activated if use_activation is None else use_activation
        if wanted and self.task == "embed":
            return "normalize"
        return "identity" if wanted is False else self.activation


def apply(function: Function, x: Vectors) -> Vectors:
    match function:
        case "tanh":
            x = np.tanh(x)
        case "relu":
            x = np.maximum(x, 0)
        case "gelu":
            x = x * (1 + _erf(x / math.sqrt(2))) / 2
        case "silu":
            x = x * apply("sigmoid", x)
        case "sigmoid":
            x = np.exp(-np.logaddexp(0, -x))
        case "softmax":
            x = np.exp(x - x.max(-1, keepdims=True))
            x = x / x.sum(-1, keepdims=True)
        case "normalize":
            x = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
    return x


_erf = np.vectorize(math.erf, otypes=[np.float32])
