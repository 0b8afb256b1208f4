"""All the weights of a model by transformers' names, whatever format they are stored in."""

from collections.abc import Callable, Sequence
from pathlib import Path

from engine._errors import ModelError
from engine.contract import Weight
from engine.models.checkpoints.dequantizer import Dequantizer
from engine.models.checkpoints.gguf.repository import GgufRepository
from engine.models.checkpoints.quantized.assembly import Assembly
from engine.models.checkpoints.quantized.layouts import LayoutError
from engine.models.checkpoints.quantized.scheme import read_scheme
from engine.models.checkpoints.quantized.tensors import raw_tensors
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.weight_files import weight_files, weights_in


def stored_format(repository: Repository) -> str | None:
    """`gguf`, a method of quantization, or None. It refuses one that is not implemented."""
    if isinstance(repository, GgufRepository):
        return "gguf"
    scheme = read_scheme(repository)
    return scheme.method if scheme else None


def stored_files(repository: Repository) -> list[Path]:
    """Downloads them if need be."""
    if isinstance(repository, GgufRepository):
        return repository.paths()
    return weight_files(repository)


def checkpoint_fingerprint(repository: Repository, files: Sequence[Path]) -> str:
    """It changes whenever the files do, or what the configuration says of how to read them."""
    stats = {str(path.resolve()): path.stat() for path in files}
    scheme = None if isinstance(repository, GgufRepository) else read_scheme(repository)
    return repr(([(path, s.st_size, s.st_ctime_ns) for path, s in stats.items()], scheme))


def stored_weights(
    repository: Repository,
    files: Sequence[Path],
    dequantizer: Dequantizer,
    is_used: Callable[[str], bool] = lambda name: True,
) -> tuple[dict[str, Weight], set[str]]:
    """Returns the weights, and the names of those that a model need not take."""
    if isinstance(repository, GgufRepository):
        from engine.models.checkpoints.gguf.tensors import gguf_weights

        return gguf_weights(repository.open(), dequantizer), set()
    weights = {weight.name: weight for path in files for weight in weights_in(path)}
    if (scheme := read_scheme(repository)) is None:
        return weights, set()
    if files[0].suffix != ".safetensors":
        raise ModelError(
            f"{repository.name} is stored quantized in .bin files, which is not implemented. "
            "Convert them to safetensors."
        )
    # A vision tower or MTP layers may be in another format. They are skipped.
    tensors = {t.name: t for path in files for t in raw_tensors(path) if is_used(t.name)}
    try:
        found = Assembly(scheme, tensors, dequantizer)
    except LayoutError as problem:
        raise mismatch(repository, f"have {problem}") from None
    return {name: weights[name] for name in found.unquantized} | found.weights, found.zero_biases


def mismatch(repository: Repository, problem: str) -> ModelError:
    remedy = "Check that config.json and the weight files come from the same model."
    if isinstance(repository, GgufRepository):
        remedy = "The file is damaged, or is a variant that is not implemented: use another."
    return ModelError(f"The weights of {repository.name} {problem}. {remedy}")
