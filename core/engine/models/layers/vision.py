"""How a decoder takes what its vision tower makes of an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.contract import Feature, ModelSpec
from engine.models.layers.layer import ForwardContext
from engine.models.layers.parts import Parts
from engine.models.layers.rope import Rope

Tensor = TypeVar("Tensor")

IS_TEXT = "is_text"
"""In `ForwardContext.saved`, with images: `[T, 1]`, 1 for text and 0 within an image."""


@dataclass(frozen=True)
class MRope:
    """Qwen's M-RoPE, in which the frequencies take turns at time, height and width."""

    rope: Rope
    sections: tuple[int, ...]

    def angles(self, height: int, width: int) -> NDArray[np.float32]:
        """For each token of a grid, how far each channel turns beyond the first token's."""
        frequencies = self.rope.frequencies()
        offsets = np.zeros((height * width, len(frequencies)), np.float32)
        for axis, along in enumerate(np.divmod(np.arange(height * width), width), start=1):
            offsets[:, axis : 3 * self.sections[axis] : 3] = along[:, None]
        return np.tile(offsets * frequencies, 2)


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A row of input embeddings has the tower's embedding, its deepstack features, M-RoPE's
    cosines less 1 and its sines, and -1. So the row of zeros that text gets changes nothing."""

    model_type: str
    hidden_size: int
    token_id: int
    """Of the tokens that take a row."""
    placeholder_ids: tuple[int, ...]
    """What stands for an image in a prompt."""
    expanded_id: int
    """The one of those that the processor replaces."""
    deepstack_layers: int = 0
    """So many of the first layers have features of the tower added to their output."""
    mrope: MRope | None = None
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which the tokens of an image all see each other."""

    @property
    def requires(self) -> set[Feature]:
        needs = {
            Feature.INPUT_EMBEDDINGS: True,
            Feature.PRIMITIVES: True,
            Feature.ROPE_POSITIONS: self.mrope,
            Feature.BIDIRECTIONAL_ATTENTION: self.bidirectional,
        }
        return {feature for feature, needed in needs.items() if needed}

    @property
    def widths(self) -> list[int]:
        """Of the parts of a row."""
        rotation = [self.mrope.rope.width] * 2 if self.mrope else []
        return [*[self.hidden_size] * (1 + self.deepstack_layers), *rotation, 1]

    def added_to(self, text: ModelSpec) -> ModelSpec:
        kind = self.bidirectional
        layers = (
            replace(layer, bidirectional=kind == "all" or bool(kind and layer.window))
            for layer in text.layers
        )
        requires = text.requires | self.requires
        return replace(text, layers=tuple(layers), requires=requires, input_size=sum(self.widths))

    def rows(
        self, features: Sequence[NDArray[np.float32]], grid: tuple[int, int] | None
    ) -> NDArray[np.float32]:
        """They do not depend on the image's place in a prompt, so they can be cached."""
        columns = list(features)
        if self.mrope and grid:
            angles = self.mrope.angles(*grid)
            columns += [np.cos(angles) - 1, np.sin(angles)]
        return np.hstack([*columns, np.full((len(features[0]), 1), -1)], dtype=np.float32)


class ImageMerger(Generic[Tensor]):
    """Puts those rows to use in a step."""

    def __init__(self, vision: Vision, parts: Parts[Tensor]) -> None:
        self._vision, self._ops, self._primitives = vision, parts.ops, parts.primitives

    def embedded(self, x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
        """`x` has the tokens' own embeddings."""
        binary = self._primitives.binary
        if self._vision.mrope:
            step.cos_sin = [self._turned(cos, sin, step) for cos, sin in step.cos_sin]
        step.saved[IS_TEXT] = binary(self._part(-1, step), 1.0, "add")
        return self._ops.add(binary(x, step.saved[IS_TEXT], "multiply"), self._part(0, step))

    def after_layer(self, layer: int, x: Tensor, step: ForwardContext[Tensor]) -> Tensor:
        if layer >= self._vision.deepstack_layers:
            return x
        return self._ops.add(x, step.wanted_rows(self._part(1 + layer, step)))

    def _turned(self, cos: Tensor, sin: Tensor, step: ForwardContext[Tensor]) -> list[Tensor]:
        """All tokens of an image have the rope position of its first, and turn on from there."""
        ops, own_cos, own_sin = self._ops, self._part(-3, step), self._part(-2, step)

        def times(a: Tensor, b: Tensor) -> Tensor:
            return self._primitives.binary(a, b, "multiply")

        return [
            ops.add(cos, ops.add(times(cos, own_cos), ops.scale(times(sin, own_sin), -1.0))),
            ops.add(sin, ops.add(times(sin, own_cos), times(cos, own_sin))),
        ]

    def _part(self, index: int, step: ForwardContext[Tensor]) -> Tensor:
        rows, widths = step.inputs.input_embeddings, self._vision.widths
        assert rows is not None
        return self._primitives.narrow(rows, sum(widths[:index]), widths[index])
