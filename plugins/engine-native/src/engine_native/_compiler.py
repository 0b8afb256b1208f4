"""Records a step function, packs its weights, and keeps both on disk."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from engine.contract import Bucket, Compiler, Host, Unsupported, WorkerConfig
from engine_native import _kernels, _store
from engine_native._lowering import Plan, lower
from engine_native._program import CompiledStep
from engine_native._threads import thread_count

_log = logging.getLogger("engine.native")


class NativeCompiler(Compiler):
    """Compiles a `fn()` that records a step on `RecordingOps`, and returns its logits.

    `fn` is not called if its plan is on disk. `CompiledStep` says what the result takes.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> CompiledStep:
        config, backend = self._config, self._start_backend()

        def write(file: IO[bytes]) -> Plan:
            from engine_native._packing import Packer  # It loads torch.

            plan, parameters = lower(fn())
            plan["parameters"] = Packer(config, backend).write(parameters, file)
            return plan

        return CompiledStep(config, backend, *_store.load_or_create(cache_dir, write))

    def fingerprint(self) -> str:
        # The code decides the plan and the layouts, also between two releases.
        files = [Path(_kernels.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in files))
        return f"{self._isa()} {digest.hexdigest()}"

    def _isa(self) -> str:
        asked, supported = self._config.options["isa"], _kernels.supported_isas()
        if asked not in ("auto", *supported):
            raise Unsupported(
                f"This CPU cannot run --platform-option isa={asked}. "
                f"Drop it, or use one of: {', '.join(supported)}."
            )
        return supported[0] if asked == "auto" else asked

    def _start_backend(self) -> _kernels.Backend:
        config, isa, asked = self._config, self._isa(), self._config.options["threads"]
        available = thread_count(Host(environ=os.environ), os.sched_getaffinity(0))
        threads = available if asked == "auto" else int(asked)
        backend = _kernels.Backend(isa, threads, _rounds_activations(config))
        _log.info("Native kernels: %s on %d threads. %s", isa, threads, _precision(config, backend))
        return backend


def _rounds_activations(config: WorkerConfig) -> bool:
    """The kernels round to the type of what they multiply by, where that is faster."""
    return config.dtype == "bfloat16" or (config.dtype == "float16" and bool(config.quantization))


def _precision(config: WorkerConfig, backend: _kernels.Backend) -> str:
    cache = config.kv_cache_dtype or config.dtype
    weights = config.quantization or ("as stored" if config.dtype == "float32" else "16-bit")
    roundings = []
    if config.quantization:
        roundings.append("to int8 for matrices, with each token's own scales")
    elif backend.multiplies_bfloat16 and config.model.stored_dtype != "float16":
        roundings.append("to bfloat16 for matrices")
    if backend.multiplies_bfloat16 and cache == "bfloat16":
        roundings.append("to bfloat16 in attention")
    if not roundings or not _rounds_activations(config):
        return f"Weights {weights}, KV cache {cache}, activations float32."
    return (
        f"Weights {weights}, KV cache {cache}. Activations are rounded {', and '.join(roundings)}; "
        "--dtype float32 turns that off."
    )
