"""Finds the shapes of model, and the limits, that a platform takes. It may refuse any others."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from engine.contract import LayerSpec, ModelSpec, Unsupported

Ask = Callable[[ModelSpec, Mapping[str, int]], object]
"""Calls `PlatformInterface.capabilities` with a model and these limits of `Config`."""


@dataclass(frozen=True, kw_only=True)
class Shapes:
    head_size: int = 128
    """The commonest, and the only one that some fused kernels take."""
    hidden: int = 48
    """Where possible not a power of two, which a kernel has to mask."""
    multiple: int = 4
    """Of every width that an op is given."""
    vocab_multiple: int = 1
    max_model_len: int = 1024
    max_num_seqs: int = 2
    max_num_batched_tokens: int = 1024

    @property
    def limits(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name.startswith("max_")}

    @property
    def model(self) -> ModelSpec:
        """A small Llama."""
        return ModelSpec(
            architecture="LlamaForCausalLM",
            vocab_size=self.vocab(101),
            hidden_size=self.hidden,
            layers=(self.layer(2, 2),),
        )

    def layer(self, heads: int, kv_heads: int, head_size: int = 0, **more: Any) -> LayerSpec:
        size = head_size or self.head_size
        fields = {"head_size": size, "scale": size**-0.5} | more
        return LayerSpec(heads=heads, kv_heads=kv_heads, **fields)

    def width(self, least: int) -> int:
        return rounded_up(least, self.multiple)

    def vocab(self, least: int) -> int:
        return rounded_up(least, self.vocab_multiple)


_HEAD_SIZES = (128, 64, 256, 96, 80, 32)
_CONTEXTS = (1024, 2048, 4096, 8192, 512, 256, 128)
# For each axis, from the shape that shows the most faults to the one that most platforms take.
_CHOICES: dict[str, list[dict[str, int]]] = {
    "a hidden size of {hidden}": [
        {"hidden": hidden, "multiple": multiple}
        for hidden, multiple in ((60, 4), *((3 * n, n) for n in (16, 32, 64, 128, 256)))
    ],
    "a vocabulary of {vocab}": [{"vocab_multiple": n} for n in (1, 8, 16, 32, 64, 128)],
}


def find_shapes(ask: Ask) -> tuple[Shapes, list[str]]:
    """The shapes to check with, and what the platform refused on the way to them."""
    refused: dict[str, str] = {}
    for shapes in _round_shapes():
        if (reason := refusal(ask, shapes.model, shapes.limits)) is None:
            break
        refused.setdefault(reason, f"heads of {shapes.head_size}, with {shapes.limits}")
    else:
        raise Unsupported(next(iter(refused)))
    # Later refusals differ from the first in several things at once.
    found = [f"{what} ({reason})" for reason, what in refused.items()][:1]
    for axis, choices in _CHOICES.items():
        for index, choice in enumerate(choices):
            tried = replace(shapes, **choice)
            if (reason := refusal(ask, tried.model, tried.limits)) is None:
                shapes = tried
                break
            if index == 0:
                what = axis.format(hidden=tried.hidden, vocab=tried.model.vocab_size)
                found.append(f"{what} ({reason})")
    # 60 only asks whether any width will do. No real model's rows are that uneven.
    return replace(shapes, hidden=48) if shapes.hidden == 60 else shapes, found


def nearest_limits(ask: Ask, shapes: Shapes, wanted: Mapping[str, int]) -> dict[str, int]:
    """Each is the least that the platform takes from the wanted one up, or else the largest."""
    limits = shapes.limits
    for name, value in wanted.items():
        larger = [rounded_up(value, 1 << bits) for bits in range(14)]
        smaller = [1 << bits for bits in reversed(range(value.bit_length()))]
        tried = (limits | {name: size} for size in dict.fromkeys([*larger, *smaller]))
        limits = next((each for each in tried if not refusal(ask, shapes.model, each)), limits)
    return limits


def refusal(ask: Ask, model: ModelSpec, limits: Mapping[str, int]) -> str | None:
    try:
        ask(model, limits)
    except Unsupported as error:
        return str(error) or "Unsupported"
    return None


def rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _round_shapes() -> Iterator[Shapes]:
    for hidden, sequences, context, head_size in product(
        (256, 1024), (2, 8, 32, 1), _CONTEXTS, _HEAD_SIZES
    ):
        yield Shapes(
            head_size=head_size,
            hidden=hidden,
            multiple=hidden,
            vocab_multiple=256,
            max_model_len=context,
            max_num_seqs=sequences,
            max_num_batched_tokens=context,
        )
