"""Groups each quantized matrix's tensors (codes, scales, zero points) into one weight."""

from collections.abc import Mapping

from engine.contract import Weight
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.quantized import layouts
from engine.models.checkpoints.quantized.layouts import LayoutError, Matrix
from engine.models.checkpoints.quantized.scheme import Scheme
from engine.models.checkpoints.quantized.tensors import RawTensor
from engine.models.checkpoints.weights import transposed

# Scales for quantizing activations and the KV cache. Only weights are quantized here.
_CALIBRATION = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub"),
    *("activation_scale", "output_scale", "output_zero_point"),
    *(
        f"{name}_{kind}"
        for name in ("q", "k", "v", "kv", "prob")
        for kind in ("scale", "zero_point")
    ),
)
# Also those of stacked experts, and the offsets of ModelOpt's KV cache.
_CALIBRATION_ENDS = (
    *(f".{name}" for name in _CALIBRATION),
    *("_proj_activation_scale", "_proj_input_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)
_CODES = ("I8", "U8", "F8_E4M3", "F8_E5M2", "F4")


class Assembly:
    def __init__(
        self, scheme: Scheme, tensors: Mapping[str, RawTensor], dequantizer: Dequantizer
    ) -> None:
        """Raises `LayoutError`."""
        self._scheme, self._dequantizer = scheme, dequantizer
        self.weights: dict[str, Weight] = {}
        self.unquantized = {
            name: tensor for name, tensor in tensors.items() if not name.endswith(_CALIBRATION_ENDS)
        }
        self.zero_biases: set[str] = set()
        """GPTQ's tools save these for layers that have no bias."""
        for name in list(self.unquantized):
            if name in self.unquantized:
                self._assemble(name)
        for name, tensor in self.unquantized.items():
            if tensor.dtype in _CODES and len(tensor.shape) in (2, 3):
                raise LayoutError(f"{name} in {tensor.dtype} without a scale")

    def _assemble(self, name: str) -> None:
        """Does nothing unless `name` is the tensor with a matrix's codes."""
        self._bytes_taken = 0
        module, _, last = name.rpartition(".")
        if last == "qweight" and self._scheme.method in ("awq", "gptq"):
            self._add(f"{module}.weight", self._awq_or_gptq(module))
        elif last == "weight_packed":
            self._add(f"{module}.weight", self._compressed(f"{module}.weight"))
        elif name.endswith("_blocks") and self._scheme.method == "mxfp4":
            stem = name.removesuffix("_blocks")
            self._add(stem, layouts.fp4(self._take(name), self._take(f"{stem}_scales")))
            # Unquantized, gpt-oss's experts are `[E, in, out]`.
            self.weights[stem] = transposed(self.weights[stem])
        elif f"{name}_scale_2" in self.unquantized:
            parts = (self._take(name + end) for end in ("", "_scale", "_scale_2"))
            self._add(name, layouts.fp4(next(parts), next(parts), next(parts)))
        # Despite its name, `scale_inv` multiplies too.
        elif scales := self._optional(f"{name}_scale_inv") or self._optional(f"{name}_scale"):
            zeros, codes = self._optional(f"{name}_zero_point"), self._take(name)
            # Older files have zero points for FP8 too, which are all 0.
            zeros = zeros if zeros and zeros.dtype in _CODES and zeros.mapped().any() else None
            self._add(name, layouts.scaled_bytes(self._scheme, codes, scales, zeros))

    def _awq_or_gptq(self, module: str) -> Matrix:
        qweight, scales, zeros = (
            self._take(f"{module}.{n}") for n in ("qweight", "scales", "qzeros")
        )
        bias = self.unquantized.get(f"{module}.bias")
        if bias and bias.dtype in layouts.FLOATS and bias.size and not bias.mapped().any():
            self.zero_biases.add(bias.name)
        if self._scheme.method == "awq":
            return layouts.awq(qweight, scales, zeros)
        return layouts.gptq(self._scheme, qweight, scales, zeros, self._optional(f"{module}.g_idx"))

    def _compressed(self, name: str) -> Matrix:
        packed, scales = self._take(f"{name}_packed"), self._take(f"{name}_scale")
        if packed.dtype == "U8":
            return layouts.fp4(packed, scales, self._optional(f"{name}_global_scale"), divides=True)
        shape = self._take(f"{name}_shape")
        layouts.check(shape, ("I32", "I64"), (2,))
        outputs, inputs = shape.mapped().tolist()
        for bits in self._scheme.integer_bits:
            if packed.shape == (outputs, inputs * bits / 32):
                zeros, g_idx = (self._optional(f"{name}_{end}") for end in ("zero_point", "g_idx"))
                return layouts.packed_integers(bits, packed, scales, zeros, g_idx)
        raise LayoutError(
            f"{packed.name} as {list(packed.shape)} for a weight of {[outputs, inputs]}"
        )

    def _add(self, name: str, matrix: Matrix) -> None:
        shape, rows = matrix
        self.weights[name] = self._dequantizer.stored(name, shape, (rows,), self._bytes_taken)

    def _take(self, name: str) -> RawTensor:
        if (tensor := self._optional(name)) is None:
            raise LayoutError(f"no {name}")
        return tensor

    def _optional(self, name: str) -> RawTensor | None:
        if tensor := self.unquantized.pop(name, None):
            self._bytes_taken += tensor.size
        return tensor
