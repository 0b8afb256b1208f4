"""Compiles the model's step for one bucket. The pretend device runs it as plain Python."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from engine.contract import Bucket, Compiler


class Frozen11NumpyCompiler(Compiler):
    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        """`fn(weights, caches, inputs)` gives `(logits, caches)`: see `sdk.ArrayWorker`."""
        # Like a device, overflow without a warning. The sampler reports logits that are NaN.
        return np.errstate(all="ignore")(fn)

    def fingerprint(self) -> str:
        return f"numpy {np.__version__}"
