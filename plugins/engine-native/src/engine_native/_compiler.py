"""Records a step function, packs its weights, and keeps both on disk."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from engine.contract import Bucket, Compiler, Host, Unsupported, WorkerConfig
from engine_native import _compile_cache, _kernels, _precision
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
        config, isa, threads = self._config, self._isa(), self._threads()

        def write(file: IO[bytes]) -> Plan:
            from engine_native._packing import Packer  # It loads torch.

            plan, parameters = lower(fn())
            packer = Packer(config, _kernels.Backend(isa, threads, round_activations=False))
            plan["parameters"] = packer.write(parameters, file)
            return plan

        plan, weights = _compile_cache.load_or_create(cache_dir, write)
        backend = _kernels.Backend(isa, threads, _precision.rounds_activations(config, plan))
        backend.bound_sums = _precision.bounds_sums(config)
        precision = _precision.describe(config, plan, backend)
        _log.info("Native kernels: %s on %d threads. %s", isa, threads, precision)
        return CompiledStep(config, backend, plan, weights)

    def fingerprint(self) -> str:
        # The code's hash, since plans and layouts can change while the version stays the same.
        files = [Path(_kernels.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in files))
        return f"{self._isa()} {digest.hexdigest()}"

    def _isa(self) -> str:
        requested, supported = self._config.options["isa"], _kernels.supported_isas()
        if requested not in ("auto", *supported):
            raise Unsupported(
                f"This CPU cannot run --platform-option isa={requested}. "
                f"Drop it, or use one of: {', '.join(supported)}."
            )
        return supported[0] if requested == "auto" else requested

    def _threads(self) -> int:
        requested = self._config.options["threads"]
        if requested != "auto":
            return int(requested)
        return thread_count(Host(environ=os.environ), os.sched_getaffinity(0))
