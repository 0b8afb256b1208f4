"""Sees whether a worker compiles after its warm-up, as far as that shows from outside."""

import sys
from typing import Any


class CompileWatch:
    def __init__(self) -> None:
        from torch.compiler import is_compiling

        self._is_compiling = is_compiling
        self._calls = self._when_warm = 0
        self._graphs_at_first = _dynamo_graphs()
        self.model_runs = 0
        """How often the model's Python has run: at each step if eager, else when it is traced."""
        self.opaque: str | None = None
        """The type of what the compiler returned, unless that was the function that it got."""

    def watched(self, compiler: Any) -> Any:
        compile = compiler.compile

        def counted(fn: Any, *arguments: Any, **keywords: Any) -> Any:
            self._calls += 1
            compiled = compile(fn, *arguments, **keywords)
            if compiled is not fn:
                self.opaque = type(compiled).__name__
            return compiled

        vars(compiler)["compile"] = counted
        return compiler

    def model_ran(self) -> None:
        # Dynamo would guard on the count, and so compile at every step.
        if not self._is_compiling():
            self.model_runs += 1

    def warmed_up(self) -> None:
        self._when_warm = self._calls + _dynamo_graphs()

    @property
    def late(self) -> int:
        return self._calls + _dynamo_graphs() - self._when_warm

    @property
    def uses_dynamo(self) -> bool:
        return _dynamo_graphs() > self._graphs_at_first


def _dynamo_graphs() -> int:
    """`torch.compile` compiles again by itself when a guard fails."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0
