"""The static tier's child process: loads the plugin as core would, then all of its modules."""

import importlib
import json
import os
import sys
from pathlib import Path

from engine.contract import PlatformInterface
from engine_conformance._core import load_from
from engine_conformance._import_hook import ImportHook
from engine_conformance._patches import CoreWatch
from engine_conformance._static import _boundary, _core_floor
from engine_conformance._static._classes import check_classes
from engine_conformance._static._core_use import check_core_use
from engine_conformance._static._effects import Effects
from engine_conformance._static._platform import PlatformChecks
from engine_conformance._static._requirements import required_modules
from engine_conformance._static._session import Session
from engine_conformance._static._source import parse
from engine_conformance._static._stubs import Stubs
from engine_conformance._wheel import ENTRY_POINT_GROUP, Wheel


def main(job_file: str) -> None:
    job = json.loads(Path(job_file).read_text("utf-8"))
    root, files, info = job["wheel"]
    wheel = Wheel(Path(root), tuple(files), info)
    session = Session(wheel, parse(wheel)[0], job["system"], job["crashed"])
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Or importing torch would load a real SDK.
    core = CoreWatch(exclude=wheel.owns)
    Stubs(session.system)
    ImportHook(wheel.owns, lambda module: session.step(f"the import of {module.__name__}"))
    effects = Effects(session)

    # All that must not load torch comes first.
    platforms = []
    for name in job["platforms"]:
        if platform := _load(session, effects, name):
            platforms.append(PlatformChecks(session, effects, platform, job["options"]))
            platforms[-1].describe()
    if not platforms:
        session.skip("no platform loads", "static.probe", "static.factory")
    _import_all(session)
    for checks in platforms:
        checks.construct()
    declared = [features for checks in platforms for features in checks.features]
    check_classes(session, frozenset.intersection(*declared) if declared else frozenset())
    check_core_use(session)
    _core_floor.check_features(session, frozenset().union(*declared))
    _core_floor.check_names(session)
    for change in core.changes():
        session.report(
            _boundary.PATCH,
            (None, None),
            expected="core's attributes are the same objects after the plugin has loaded",
            found=f"{change.name} was changed",
            fix=_boundary.PATCH_FIX,
        )


def _load(session: Session, effects: Effects, name: str) -> PlatformInterface | None:
    wheel = session.wheel
    entry = wheel.distribution.entry_points.select(group=ENTRY_POINT_GROUP)[name]
    location = wheel.modules.get(entry.value.partition(":")[0]), None
    with (
        session.catching(
            "static.entry-point",
            location,
            expected="the entry point loads, and its engine_platform hook returns the platform",
            fix="Fix this error. The hook needs @hookimpl, and must not swallow exceptions.",
        ),
        session.step(f"the loading of {name}"),
        effects.forbidden("loading the entry point", location),
    ):
        return load_from(wheel.root / wheel.info, name)
    return None


def _import_all(session: Session) -> None:
    wheel = session.wheel
    # What an SDK adds to another package, such as `torch.npu`, is used without an import.
    for name in session.system:
        if "." in name:
            fix = "List the outer package under system-modules instead."
            with session.catching(
                "static.import", (None, None), expected=f"{name} imports", fix=fix
            ):
                importlib.import_module(name)
    for name, file in wheel.modules.items():
        # A compiled module may link against the SDK, which no stub can replace.
        if not file.endswith(".py"):
            session.skip(f"{name} is compiled, and was not imported on its own", "static.import")
        if name not in session.sources or name.endswith("__main__"):
            continue
        with session.catching(
            "static.import",
            (file, None),
            expected="each module imports, with the system's modules stubbed",
            fix="Fix this error. Work that needs the device belongs in the worker.",
        ):
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if error.name not in required_modules(wheel):
                    raise
                reason = f"{name} needs {error.name}: install it, or list it under system-modules"
                session.skip(reason, "static.import", "static.missing-member", "static.signature")


if __name__ == "__main__":
    main(sys.argv[1])
