"""In the child: reports findings, and turns the plugin's exceptions into them."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

from engine_conformance._child import send
from engine_conformance._results import Finding
from engine_conformance._static._source import Source
from engine_conformance._wheel import Wheel

Location = tuple[str | None, int | None]


class CrashedBefore(BaseException):
    """This step ended an earlier child, and was reported then."""


@dataclass(frozen=True)
class Session:
    wheel: Wheel
    sources: dict[str, Source]
    system: list[str]
    crashed: list[str]

    def report(
        self, check: str, location: Location, *, expected: str, found: str, fix: str
    ) -> None:
        file, line = location
        self.add(
            Finding(check=check, expected=expected, found=found, fix=fix, file=file, line=line)
        )

    def add(self, finding: Finding) -> None:
        send(["finding", asdict(finding)])

    def skip(self, reason: str, *checks: str) -> None:
        for check in checks:
            send(["skipped", {"check": check, "skipped": reason}])

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Tells the parent where a crash happened, so that the next child can go around it."""
        if name in self.crashed:
            raise CrashedBefore(name)
        send(["begin", name])
        try:
            yield
        finally:
            send(["end", name])

    @contextmanager
    def catching(
        self, check: str, location: Location, *, expected: str, fix: str
    ) -> Iterator[None]:
        try:
            yield
        except CrashedBefore as step:
            self.skip(f"the process ended in {step}", check)
        except (Exception, SystemExit) as error:
            found = f"{type(error).__name__}: {error}"
            self.report(
                check, self.raised_at(error) or location, expected=expected, found=found, fix=fix
            )

    def raised_at(self, error: BaseException) -> Location | None:
        """The plugin's innermost line on the way to the first cause."""
        if error.__cause__ and (location := self.raised_at(error.__cause__)):
            return location
        return self.innermost(traceback.extract_tb(error.__traceback__))

    def innermost(self, stack: traceback.StackSummary) -> Location | None:
        locations = [(self._file(frame.filename), frame.lineno) for frame in reversed(stack)]
        return next((location for location in locations if location[0]), None)

    def defined_at(self, function: Any) -> Location:
        function = getattr(function, "__func__", function)
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        if isinstance(function, FunctionType) and (
            file := self._file(function.__code__.co_filename)
        ):
            return file, function.__code__.co_firstlineno
        return None, None

    def _file(self, filename: str) -> str | None:
        path = Path(filename)
        if not path.is_relative_to(self.wheel.root):
            return None
        file = path.relative_to(self.wheel.root).as_posix()
        return file if file in self.wheel.files else None
