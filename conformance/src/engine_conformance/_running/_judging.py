"""Compares what a worker computed with the reference."""

from collections.abc import Sequence

import numpy as np

from engine_conformance._running._batches import Text
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import Part
from engine_conformance._running._verdicts import Failed

TOLERANCE = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}
"""An error may be this share of 1 plus the value's size: several roundings of that dtype."""


def judge(
    rig: Rig,
    texts: Sequence[Text],
    parts: Sequence[Part] = (),
    setting: str = "",
    least_tolerance: float = 0,
) -> None:
    """Every logit that the worker gave, in the columns of these parts or of all, is right."""
    tolerance, wrong = max(least_tolerance, TOLERANCE[rig.config.dtype]), {}
    for text in texts:
        positions = sorted(text.logits)
        expected = rig.model.expected(text.tokens, text.rope_offset, positions, text.extras)
        found = np.stack([text.logits[position] for position in positions])
        near = np.abs(found - expected) <= tolerance * (1 + np.abs(expected))
        if near.all():
            continue
        for part in [own for own in rig.model.parts if own in parts or not parts]:
            columns = rig.model.columns[part.name]
            if part.name not in wrong and not near[:, columns].all():
                row, column = np.argwhere(~near[:, columns])[0]
                at = row, columns.start + column
                wrong[part.name] = (
                    f"{part.name}: {found[at]:.5g} for {expected[at]:.5g}, first at position "
                    f"{positions[row]} of {len(text.tokens)} tokens, column {column}"
                )
    if wrong:
        raise Failed(
            f"the float32 reference's values, to {tolerance:g} in {rig.config.dtype}{setting}",
            "\n".join(wrong.values()),
        )


def exercise(rig: Rig, batched: bool = True) -> list[Text]:
    """Two prompts, and decode steps that take the longer one into a new block."""
    texts = [rig.text(rig.block_size * -(-32 // rig.block_size) + 2), rig.text(8)]
    for together in [texts] if batched else [texts[:1], texts[1:]]:
        rig.generate(together, decodes=3)
    return texts
