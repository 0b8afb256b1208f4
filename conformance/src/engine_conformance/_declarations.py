"""A plugin's `conformance.toml`: the modules that the system provides, and waivers."""

import tomllib
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from engine_conformance._results import Finding
from engine_conformance._wheel import Wheel, within

CHECK = "static.declarations"
FILE_NAME = "conformance.toml"
TIERS = ("static", "simulated", "device")


@dataclass(frozen=True, kw_only=True)
class Waiver:
    id: str
    reason: str
    file: str
    line: int | None
    finding: str | None = None
    """Words from the one finding that it excuses. Without them it excuses the whole check."""


@dataclass
class Declarations:
    system_modules: list[str] = field(default_factory=list)
    waivers: list[Waiver] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def read_declarations(wheel: Wheel) -> Declarations:
    declarations = Declarations()
    for package in sorted(wheel.packages):
        if (file := f"{package.replace('.', '/')}/{FILE_NAME}") in wheel.files:
            _read(wheel, file, declarations)
    return declarations


def _read(wheel: Wheel, file: str, into: Declarations) -> None:
    def refuse(expected: str, found: object, near: str | None = None) -> None:
        into.findings.append(
            Finding(
                check=CHECK,
                expected=expected,
                found=str(found),
                fix=f"Correct {FILE_NAME}.",
                file=file,
                line=wheel.line_of(file, near) if near else None,
            )
        )

    try:
        table = tomllib.loads((wheel.root / file).read_text("utf-8-sig"))
    except ValueError as error:
        refuse("TOML, saved as UTF-8", error)
        return
    for key in sorted(table.keys() - {"system-modules", "waiver"}):
        refuse("the keys system-modules and waiver", f"the key {key}", key)

    modules = table.get("system-modules", [])
    for name in modules if isinstance(modules, list) else [None]:
        if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
            refuse('a list of import names, like ["torch_npu"]', repr(modules), "system-modules")
        elif wheel.owns(name) or within(name, "engine") or name in ("torch", "numpy"):
            refuse("modules that a vendor's SDK provides", f"{name}, which cannot be stubbed", name)
        else:
            into.system_modules.append(name)

    waivers = table.get("waiver", [])
    for waiver in waivers if isinstance(waivers, list) else [None]:
        if not _is_waiver(waiver):
            expected = "[[waiver]] tables, each with an id, a reason and at most a finding, as text"
            refuse(expected, repr(waiver or waivers), "waiver")
        elif (
            not waiver["id"].startswith(tuple(f"{tier}." for tier in TIERS))
            or waiver["id"] == CHECK
        ):
            refuse("a waivable check's id, like static.import", waiver["id"], waiver["id"])
        else:
            near = waiver.get("finding", waiver["id"])
            line = wheel.line_of(file, near) or wheel.line_of(file, waiver["id"])
            into.waivers.append(Waiver(**waiver, file=file, line=line))


def _is_waiver(value: Any) -> TypeGuard[dict[str, str]]:
    return (
        isinstance(value, dict)
        and value.keys() - {"finding"} == {"id", "reason"}
        and all(isinstance(text, str) and text.strip() for text in value.values())
    )
