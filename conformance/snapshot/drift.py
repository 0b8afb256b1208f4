"""Compares the public surface with each release's, and names what would break a plugin or a user.

Run as a script, it records today's surface. It refuses if a change breaks.
"""

import argparse
import json
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interfaces import interfaces
from literals import added_values
from observed import observed
from python_names import Api, python_names

SNAPSHOT = Path(__file__).with_name("v1.json")
RELEASES = sorted(Path(__file__).parents[1].glob("frozen/snapshot-*.json"))
ACCEPTED = Path(__file__).with_name("accepted.toml")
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
        **observed(),
    }


def breaking_changes(old: Api, new: Api) -> list[str]:
    changes = []
    for path in sorted(old.keys() | new.keys()):
        owner = re.sub(r"([. ][^. \[]*|\[])$", "", path)
        if path not in new:
            if owner in new or owner not in old:
                changes.append(f"{path} was removed")
        elif path in old:
            changes += _changes(path, old[path], new[path], old)
        elif owner in old and new[path].get("required"):
            changes.append(f"{path} is new and required")
    return changes


def _changes(path: str, old: dict[str, Any], new: dict[str, Any], release: Api) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        before: Any = old.get(key)
        after: Any = new.get(key)
        if before == after or _only_promises_more(key, before, after):
            continue
        if key == "required":
            yield from [f"{path} became required"] if after else ()
        elif key == "default" and old.get("required"):
            continue
        elif key in ("value", "field") and (values := added_values(str(before), str(after))):
            yield from (
                f"{path} has the new value {value!r}, which is behind no new Feature"
                for value in values
                if not old.get("open")
                and not _is_new_feature(new.get("behind", {}).get(value), release)
            )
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


def _only_promises_more(key: str, before: Any, after: Any) -> bool:
    if key == "behind":
        return bool((before or {}).items() <= (after or {}).items())
    return key == "open" and bool(after)


def _is_new_feature(name: str | None, release: Api) -> bool:
    """A plugin of that release may declare its features, and knows no later value."""
    return name is not None and f"engine.contract.Feature.{name}" not in release


def _added_parameters(key: str, before: Any, after: Any) -> list[str] | None:
    """None unless the change only adds parameters, and moves none."""
    if key == "parameters" and after[: len(before)] == before:
        return list(after[len(before) :])
    if key == "keywords":
        return [text for text in after if text not in before]
    return None


def refusal(api: Api) -> str:
    """Empty if `api` keeps all that was released, but for the changes that are accepted by name."""
    changes = {c for release in RELEASES for c in breaking_changes(read(release), api)}
    reasons = tomllib.loads(ACCEPTED.read_text("utf-8"))
    accepted = {change for change, reason in reasons.items() if reason}
    sections = {
        "These changes break version 1 (see docs/compatibility.md):": changes - accepted,
        f"{ACCEPTED.name} names changes that were not made. Remove them:": accepted - changes,
    }
    return "\n".join("\n  ".join([title, *sorted(of)]) for title, of in sections.items() if of)


def read(snapshot: Path) -> Api:
    api: Api = json.loads(snapshot.read_text("utf-8"))
    return api


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    api = describe()
    if message := refusal(api):
        sys.exit(message)
    lines = [f"  {json.dumps(path)}: {json.dumps(api[path])}" for path in sorted(api)]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
