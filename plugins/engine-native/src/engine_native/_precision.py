"""Whether the kernels may round activations, and the log line that says what they round."""

from engine.contract import WorkerConfig
from engine_native import _kernels
from engine_native._layouts import Layout
from engine_native._lowering import Plan


def rounds_activations(config: WorkerConfig, plan: Plan) -> bool:
    """The kernels round to the type of what they multiply by, where that is faster."""
    has_integers = any(map(_multiplies_integers, _layouts(plan)))
    return config.dtype == "bfloat16" or (config.dtype == "float16" and has_integers)


def bounds_sums(config: WorkerConfig) -> bool:
    """Whether to use InputType::int8_bounded. A pooling model only prefills, so it gains most."""
    return config.quantization == "int8" and config.model.output_size is not None


def describe(config: WorkerConfig, plan: Plan, backend: _kernels.Backend) -> str:
    cache = config.kv_cache_dtype or config.dtype
    weights = config.quantization or ("as stored" if config.dtype == "float32" else "16-bit")
    if any(entry.get("as_stored") for entry in plan["parameters"]):
        others = f", and the others {config.quantization}" if config.quantization else ""
        weights = f"quantized as stored{others}"

    layouts, roundings = _layouts(plan), []
    if any(map(_multiplies_integers, layouts)):
        roundings.append("to int8 for matrices, with each token's own scales")
    if backend.multiplies_bfloat16 and any(x.get("type") == "bfloat16" for x in layouts):
        roundings.append(f"to bfloat16 for {'16-bit ' if roundings else ''}matrices")
    if backend.multiplies_bfloat16 and cache == "bfloat16":
        roundings.append("to bfloat16 in attention")
    if not roundings or not rounds_activations(config, plan):
        return f"Weights {weights}, KV cache {cache}, activations float32."
    return (
        f"Weights {weights}, KV cache {cache}. Activations are rounded {', and '.join(roundings)}; "
        "--dtype float32 turns that off."
    )


def _layouts(plan: Plan) -> list[Layout]:
    return [layout for entry in plan["parameters"] for layout in entry.get("layouts", ())]


def _multiplies_integers(layout: Layout) -> bool:
    return layout.get("codes") not in (None, "e4m3")
