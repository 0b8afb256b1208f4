"""How a decoder merges its vision tower's output into the token embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.contract import Feature, ModelSpec
from engine.models.layers.builder import Builder
from engine.models.layers.layer import ForwardContext
from engine.models.layers.rope import Rope

Tensor = TypeVar("Tensor")

IS_TEXT = "is_text"
"""The key in `ForwardContext.saved` of a `[T, 1]` mask: 1 for text, 0 for image tokens."""


@dataclass(frozen=True)
class MRope:
    """Qwen's interleaved M-RoPE: frequencies alternate among the time, height and width axes."""

    rope: Rope
    sections: tuple[int, ...]

    def angles(self, height: int, width: int) -> NDArray[np.float32]:
        """For each token of a grid, its rotation angles relative to the first token."""
        inv_freq = self.rope.inv_freq()
        offsets = np.zeros((height * width, len(inv_freq)), np.float32)
        for axis, along in enumerate(np.divmod(np.arange(height * width), width), start=1):
            offsets[:, axis : 3 * self.sections[axis] : 3] = along[:, None]
        return np.tile(offsets * inv_freq, 2)


@dataclass(frozen=True, kw_only=True)
class Vision:
    """The image settings of a decoder, and the layout of its input embeddings.

    A row holds the tower's embedding, its deepstack features, M-RoPE's `cos - 1` and `sin`, and -1.
    So the row of zeros that a text token gets changes nothing.
    """

    model_type: str
    hidden_size: int
    token_id: int
    """The image token, whose embedding is replaced."""
    placeholder_ids: tuple[int, ...]
    """The tokens that a chat template writes for one image."""
    expanded_id: int
    """The placeholder token that the processor expands."""
    deepstack_layers: int = 0
    """The number of first layers that have vision features added to their output."""
    mrope: MRope | None = None
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens attend to each other bidirectionally."""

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
        """The widths of a row's sections."""
        rotation = [self.mrope.rope.rotary_dim] * 2 if self.mrope else []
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
        """An image's input embeddings. They do not depend on its position, and so are cached."""
        columns = list(features)
        if self.mrope and grid:
            angles = self.mrope.angles(*grid)
            columns += [np.cos(angles) - 1, np.sin(angles)]
        return np.hstack([*columns, np.full((len(features[0]), 1), -1)], dtype=np.float32)


class ImageMerger(Generic[Tensor]):
    """Applies the input embeddings in a forward pass."""

    def __init__(self, vision: Vision, builder: Builder[Tensor]) -> None:
        self._vision, self._ops, self._primitives = vision, builder.ops, builder.primitives

    def embedded(self, x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        """Replaces the image tokens' rows of the token embeddings `x`."""
        binary = self._primitives.binary
        if self._vision.mrope:
            context.cos_sin = [self._rotated(cos, sin, context) for cos, sin in context.cos_sin]
        context.saved[IS_TEXT] = binary(self._section(-1, context), 1.0, "add")
        return self._ops.add(
            binary(x, context.saved[IS_TEXT], "multiply"), self._section(0, context)
        )

    def after_layer(self, layer: int, x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        if layer >= self._vision.deepstack_layers:
            return x
        return self._ops.add(x, context.needed_rows(self._section(1 + layer, context)))

    def _rotated(self, cos: Tensor, sin: Tensor, context: ForwardContext[Tensor]) -> list[Tensor]:
        """An image's tokens share its first token's rope position. This adds their own angles."""
        ops, own_cos, own_sin = self._ops, self._section(-3, context), self._section(-2, context)

        def times(a: Tensor, b: Tensor) -> Tensor:
            return self._primitives.binary(a, b, "multiply")

        return [
            ops.add(cos, ops.add(times(cos, own_cos), ops.scale(times(sin, own_sin), -1.0))),
            ops.add(sin, ops.add(times(sin, own_cos), times(cos, own_sin))),
        ]

    def _section(self, index: int, context: ForwardContext[Tensor]) -> Tensor:
        rows, widths = context.inputs.input_embeddings, self._vision.widths
        assert rows is not None
        return self._primitives.narrow(rows, sum(widths[:index]), widths[index])
