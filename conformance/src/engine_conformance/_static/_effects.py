"""In the child: what importing and probing a plugin does to the process."""

import builtins
import importlib.metadata
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import numpy as np

from engine_conformance._child import CHANNEL
from engine_conformance._environment import needed_by, requirements, top_level_modules
from engine_conformance._static._session import Location, Session

CHECK = "static.side-effect"
_HEAVY_IMPORTS = ("torch", "transformers")
_FORBIDDEN_EVENTS = {
    "ctypes.dlopen": "loads a native library",
    "os.exec": "starts a program",
    "os.mkdir": "makes a folder",
    "os.posix_spawn": "starts a program",
    "os.system": "starts a program",
    "socket.connect": "uses the network",
    "socket.getaddrinfo": "uses the network",
    "subprocess.Popen": "starts a program",
}
_HOST_FOLDERS = ("/dev/", "/sys/", "/proc/")
_READS = ("open", "os.listdir", "os.scandir")


class Effects:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._events: list[tuple[str, Any, Location]] | None = None
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)

    @contextmanager
    def forbidden(
        self, what: str, location: Location, *, host_is_described: bool = False
    ) -> Iterator[None]:
        """Report whatever the block changes, loads, writes or prints."""
        before, modules, printed = _state(), set(sys.modules), StringIO()
        events = self._events = []
        try:
            with redirect_stdout(printed):
                yield
        finally:
            self._events = None
            after = _state()
            changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
            effects = [(f"prints {printed.getvalue()!r}", location)] if printed.getvalue() else []
            if sdks := self._sdks(set(sys.modules) - modules):
                # All that an SDK does on import follows from this one cause.
                sites = {
                    name.partition(".")[0]: at for e, name, at in events[::-1] if e == "import"
                }
                effects = [(f"loads {name}", sites.get(name, location)) for name in sdks]
            else:
                effects += [(f"changes {key}", location) for key in changed]
                effects += [
                    (f"{_FORBIDDEN_EVENTS[e]}: {value}", at)
                    for e, value, at in events
                    if e in _FORBIDDEN_EVENTS
                ]
                effects += [(f"writes {path}", at) for e, path, at in events if e == "write"]
            for effect, at in effects:
                self._session.report(
                    CHECK,
                    at,
                    expected="importing, probing and capabilities load no SDK and change nothing",
                    found=f"{what} {effect}",
                    fix="Import torch and the SDK inside the factories, and act in the worker. "
                    "Variables belong in Capabilities.environments.",
                )
            for event, path, at in events if host_is_described else ():
                if event in _READS and str(path).startswith(_HOST_FOLDERS):
                    self._session.report(
                        "static.probe",
                        at,
                        expected="the probe reads its Host alone",
                        found=f"it reads {path} of the real machine",
                        fix="Use host.read, host.glob and host.exists.",
                    )

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        events = self._events
        if events is None or not (
            event in _FORBIDDEN_EVENTS or event in _READS or event == "import"
        ):
            return
        value = args[1] if event == "socket.connect" else args[0]
        # `import ctypes` opens the running program, and the kit reports each import as it goes.
        if value is None or str(value) in (os.devnull, os.environ.get(CHANNEL)):
            return
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(value, int):
            event = "write"
        self._events = None  # Finding the place causes events too.
        try:
            stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
            stack.reverse()
            if location := self._session.innermost(stack):
                events.append((event, value, location))
        finally:
            self._events = events

    def _sdks(self, loaded: set[str]) -> list[str]:
        """The SDKs among the modules: all outside code but core's light needs and plugins'."""
        session = self._session
        outside = {name.partition(".")[0] for name in loaded if not session.wheel.owns(name)}
        outside -= {"engine", *sys.stdlib_module_names}
        sdks = outside & {*_HEAVY_IMPORTS} | {name for name in session.system if name in loaded}
        if outside - sdks:
            light = {"core", *needed_by(importlib.metadata.distribution("core"))}
            for name, needed in needed_by(session.wheel.distribution).items():
                builds_on_core = any(r.name == "core" for r in requirements(needed))
                if name not in light and not builds_on_core:
                    sdks |= outside & top_level_modules(name)
        return sorted(sdks)


def _state() -> dict[str, Any]:
    loggers = {"the root logger": logging.root, "core's logger": logging.getLogger("engine")}
    return {
        **{f"the variable {name}": value for name, value in os.environ.items()},
        **{name: (lg.level, [*lg.handlers], lg.propagate) for name, lg in loggers.items()},
        "logging": (logging.root.manager.disable, logging.getLoggerClass()),
        "the warning filters": list(warnings.filters),
        "sys.path": list(sys.path),
        "the import hooks": list(sys.meta_path),
        "sys.excepthook": sys.excepthook,
        "the builtins": dict(vars(builtins)),
        "the working folder": os.getcwd(),
        "the running threads": threading.enumerate(),
        "a signal handler": [signal.getsignal(number) for number in signal.Signals],
        "the start method of processes": multiprocessing.get_start_method(allow_none=True),
        "the state of random": random.getstate(),
        "the state of numpy.random": np.random.get_state()[1].tobytes(),  # type: ignore[index]
        "numpy's error handling": np.geterr(),
    }
