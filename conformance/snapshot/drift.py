"""Compares the public surface with its snapshot, and names what would break a plugin or a user.

Run as a script, it records additions. It refuses a change that breaks.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interfaces import interfaces
from python_names import Api, python_names

SNAPSHOT = Path(__file__).with_name("v1.json")
CORE = Path(__file__).parents[2] / "core"
KIT = Path(__file__).parents[1] / "src"

# Core calls the methods of the contract's and the sdk's classes, so a plugin's override would not
# take even an optional new parameter. These two classes plugins only call.
_OVERRIDDEN = re.compile(r"engine\.(contract|sdk)\.(?!Host\.|Accelerator\.)\w+\.(?!__init__)\w+")


def describe(core: Path = CORE) -> Api:
    return {
        **python_names(core, "engine", "engine.contract", "engine.sdk"),
        **python_names(KIT, "engine_conformance"),
        **interfaces(core),
    }


def breaking_changes(old: Api, new: Api) -> list[str]:
    changes = []
    for path in sorted(old.keys() | new.keys()):
        owner = re.sub(r"[. ][^. ]*$", "", path)
        if path not in new:
            if owner in new or owner not in old:
                changes.append(f"{path} was removed")
        elif path in old:
            changes += _changes(path, old[path], new[path])
        elif owner in old and new[path].get("required"):
            changes.append(f"{path} is new and required")
    return changes


def _changes(path: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        before: Any = old.get(key)
        after: Any = new.get(key)
        if before == after:
            continue
        if key == "required":
            yield from [f"{path} became required"] if after else ()
        elif key == "default" and old.get("required"):
            continue
        elif key == "accepts" and before:
            lost = [value for value in before if after and value not in after]
            yield from (f"{path} no longer accepts {value}" for value in lost)
        elif key == "keywords" and (lost := sorted(set(before or ()) - set(after or ()))):
            yield from (f"{path} no longer takes {text}" for text in lost)
        elif (added := _added_parameters(key, before or [], after or [])) is None:
            yield f"{path} changed its {key} from {before} to {after}"
        elif _OVERRIDDEN.fullmatch(path):
            yield from (
                f"{path} has a new parameter, which plugins do not take: {p}" for p in added
            )
        else:
            needed = [p for p in added if " = " not in p and not p.startswith("*")]
            yield from (
                f"{path} has a new parameter, which callers do not pass: {p}" for p in needed
            )


def _added_parameters(key: str, before: Any, after: Any) -> list[str] | None:
    """None unless the change only adds parameters, and moves none."""
    if key == "parameters" and after[: len(before)] == before:
        return list(after[len(before) :])
    if key == "keywords":
        return [text for text in after if text not in before]
    return None


def refusal(changes: list[str]) -> str:
    return "\n  ".join(["These changes break version 1 (see docs/compatibility.md):", *changes])


def recorded() -> Api:
    api: Api = json.loads(SNAPSHOT.read_text("utf-8"))
    return api


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--accept-breaking", action="store_true", help="for what no release has had yet"
    )
    accepted, api = parser.parse_args().accept_breaking, describe()
    if not accepted and (changes := breaking_changes(recorded(), api)):
        sys.exit(refusal(changes))
    lines = [f"  {json.dumps(path)}: {json.dumps(api[path])}" for path in sorted(api)]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
