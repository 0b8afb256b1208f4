"""Stand-ins for the modules that a plugin declares as the system's."""

import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from engine_conformance._wheel import within


class Stub:
    """Any value of an SDK: it has every attribute, and can be called, subclassed and decorate."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        value = "999.0.0" if name == "__version__" else Stub()
        setattr(self, name, value)
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A decorated class stays in sight of the checks.
        decorates = len(args) == 1 and not kwargs and isinstance(args[0], type | FunctionType)
        return args[0] if decorates else Stub()

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (type("StubBase", (), {"__init__": lambda self, *args, **kwargs: None}),)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def _another(self, *args: Any) -> Any:
        return Stub()

    __getitem__ = __or__ = __ror__ = __add__ = __radd__ = __mul__ = __rmul__ = __enter__ = _another

    def __exit__(self, *args: object) -> None:
        pass


class _StubModule(Stub, ModuleType):
    pass


class Stubs:
    """Serves the modules even where they are installed, so that each machine gives one verdict."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not within(name, *self._names) or _importer() == "torch":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _importer() -> str:
    """The package that is importing. torch looks for SDKs, and would trust a stub."""
    frame = sys._getframe(2)
    while frame.f_back and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]
