"""The compiler of a device that needs none."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.contract import Bucket, Compiler


class EagerCompiler(Compiler):
    """Runs the step function as it is."""

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        return fn

    def fingerprint(self) -> str:
        return "eager"
