"""Finds the first op whose result is wrong though its inputs are right, by bisecting its values."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from engine_conformance._real_model._comparing import Comparison
from engine_conformance._real_model._intercepting import ATTENTION_OPS
from engine_conformance._real_model._recording import Recording, sketch
from engine_conformance._real_model._tolerance import Measure, limit
from engine_conformance._real_model._truncation import CannotFlatten, TruncatedModel
from engine_conformance._real_model._workload import replay
from engine_conformance._running._assertions import Location
from engine_conformance._running._fixtures._platform import PlatformUnderTest, location_of
from engine_conformance._running._reference import Array

# One rounding to bfloat16, for values that it happens to hold exactly.
_MIN_NOISE = 2.0**-9
# Of a float32 logprob near -10, through which a value is read.
_READING_ERROR = 2e-6
# Each costs a load, and a plugin that fails so often is unlikely to run the next.
_MAX_ERRORS = 6


class Trace(NamedTuple):
    text: str
    location: Location | None


def trace(under_test: PlatformUnderTest, comparison: Comparison) -> Trace:
    return _Tracer(under_test, comparison).run()


class _Tracer:
    def __init__(self, under_test: PlatformUnderTest, comparison: Comparison) -> None:
        self._under_test, self._comparison = under_test, comparison
        self._sequence, self._wrong_positions = comparison.wrong_rows()
        tokens = comparison.results[self._sequence].tokens
        self._exact, self._rounded = Recording("float32"), Recording("bfloat16")
        for recording in self._exact, self._rounded:
            # The second sequence makes the logit rows fewer than the tokens, to tell the two apart.
            sequences, positions = [tokens, tokens[:2]], [range(len(tokens)), [1]]
            recording.compute(comparison.model, comparison.config, sequences, positions)
        self._values = self._rounded.values
        self._unreadable = {n for n, value in enumerate(self._values) if value.sketch is None}
        self._right: dict[int, Measure] = {}
        self._op_locations: dict[str, Location | None] = {}
        self._errors: list[str] = []

    def run(self) -> Trace:
        wrong, measure = None, None
        while (number := self._next_to_read(wrong)) is not None:
            if len(self._errors) == _MAX_ERRORS:
                return Trace(self._given_up(wrong), None)
            if (read := self._read(number)) is None:
                self._unreadable.add(number)
            elif read.holds:
                self._right[number] = read
            else:
                wrong, measure = number, read
        if wrong is None or measure is None:
            return Trace(self._no_op_is_wrong(), None)
        return Trace(self._described(wrong, measure), self._location(wrong))

    def _next_to_read(self, wrong: int | None) -> int | None:
        """The middle one of the suspects. When none is left, the inputs of the wrong one."""
        earlier = (
            set(range(len(self._values))) if wrong is None else self._ancestors({wrong}) - {wrong}
        )
        cleared = self._ancestors({n for n in self._right if wrong is None or n < wrong})
        if suspects := sorted(earlier - cleared - self._unreadable):
            return suspects[len(suspects) // 2]
        # A right value does not prove its inputs right: a fault may be in columns that it ignores.
        inputs = self._nearest_readable(wrong) if wrong is not None else set()
        return max(inputs - self._right.keys(), default=None)

    def _ancestors(self, numbers: set[int]) -> set[int]:
        """These values, and all that they are computed from."""
        found = set(numbers)
        for number in range(max(numbers, default=0), 0, -1):
            if number in found:
                found |= self._values[number].inputs
        return found

    def _unread_inputs(self, wrong: int) -> set[int]:
        """The unreadable values between this one and those that can be read."""
        found, pending = set[int](), {wrong}
        while pending:
            new = (self._values[pending.pop()].inputs & self._unreadable) - found
            found |= new
            pending |= new
        return found

    def _nearest_readable(self, wrong: int) -> set[int]:
        group = {wrong, *self._unread_inputs(wrong)}
        return {n for number in group for n in self._values[number].inputs} - self._unreadable

    def _read(self, number: int, adds_dummy_layer: bool = True) -> Measure | None:
        """How far the plugin's value is from the reference's. None if it cannot be read."""
        comparison = self._comparison
        truncated = TruncatedModel(
            self._values[number], self._rounded, comparison.config, adds_dummy_layer
        )
        source = truncated.around(comparison.model.source(comparison.config))
        try:
            rows = replay(
                self._under_test.platform,
                truncated.config,
                source,
                comparison.results,
                self._sequence,
            )
        except CannotFlatten:
            self._unreadable |= {n for n, x in enumerate(self._values) if len(x.row_shape) > 1}
            return None
        except Exception as error:
            self._errors.append(f"{type(error).__name__}: {str(error)[:300]}")
            return None
        self._op_locations = {
            op: location_of(truncated.ops, op) for op in set(self._rounded.ops_called)
        }
        measure = self._measured(number, rows)
        if truncated.dummy_layer and adds_dummy_layer and not np.isfinite(measure.error):
            return self._read(number, adds_dummy_layer=False)  # Attention may have made the NaN.
        return measure

    def _measured(self, number: int, rows: dict[int, Array]) -> Measure:
        positions, dtype = sorted(rows), self._comparison.config.dtype
        exact, rounded = (r.values[number].sketch for r in (self._exact, self._rounded))
        assert exact is not None and rounded is not None
        exact, rounded = exact[positions], rounded[positions]
        found = sketch(np.stack([rows[position] for position in positions]))
        size = _length(exact) + np.finfo(np.float32).tiny
        noise = np.maximum(_length(rounded - exact) / size, _MIN_NOISE)
        unsure = _READING_ERROR * (len(rows[positions[0]]) * found.shape[1]) ** 0.5
        errors = np.maximum(_length(found - exact) - unsure, 0) / size
        if not np.isfinite(errors).all():
            return Measure("", np.inf, 0)
        wrong = np.isin(positions, self._wrong_positions)
        median = float(np.median(errors[wrong]))
        typical = Measure("of a row's size", median, limit(np.median(noise[wrong]), dtype))
        worst = Measure("of a row's size", errors.max(), limit(noise.max(), dtype))
        return typical if self._comparison.experts or not typical.holds else worst

    def _described(self, wrong: int, measure: Measure) -> str:
        value = self._values[wrong]
        lines = [f"first to diverge: {value.label}", f"its result {_how_wrong(measure)}"]
        if inputs := [self._right[n] for n in self._nearest_readable(wrong)]:
            lines[-1] += f"; its inputs are off by {max(x.error for x in inputs):.2g} at most"
        if unread := sorted(self._unread_inputs(wrong)):
            labels = dict.fromkeys(self._values[number].label for number in unread)
            lines.append(f"or one of these, whose results cannot be read: {'; '.join(labels)}")
        if value.after_torch_code:
            lines.append("or the model's torch code before it, on this plugin's tensors")
        if not self._right:
            lines.append("no value was right, so also suspect the sampler, which reads them")
        return "\n".join(lines)

    def _given_up(self, wrong: int | None) -> str:
        known = "" if wrong is None else f" further back than {self._values[wrong].label}"
        cause = "".join(f": {error}" for error in self._errors[-1:])
        return f"it could not be traced{known}, since the plugin fails on shortened models{cause}"

    def _no_op_is_wrong(self) -> str:
        if not self._right:
            return self._given_up(None)
        last = self._values[max(self._right)].label
        return (
            f"no op diverges by itself, up to {last}: suspect what follows that, the sampler, "
            "or a fusion that a shortened model does not get"
        )

    def _location(self, wrong: int) -> Location | None:
        op = self._rounded.ops_called[self._values[wrong].call]
        if op in ATTENTION_OPS:
            with suppress(Exception):
                return location_of(
                    self._under_test.platform.create_attention(self._comparison.config), op
                )
        return self._op_locations.get(op)


def _how_wrong(measure: Measure) -> str:
    return f"is off by {measure}" if np.isfinite(measure.error) else "has NaN or infinity"


def _length(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1))
