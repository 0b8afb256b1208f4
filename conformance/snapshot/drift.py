"""Compares the contract and the sdk with their snapshot, and names what would break a plugin.

`python conformance/snapshot/drift.py` records additions. It refuses a change that breaks.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

SNAPSHOT = Path(__file__).with_name("v1.json")
CORE = Path(__file__).parents[2] / "core"
Api = dict[str, dict[str, Any]]

# Classes whose methods plugins call and never override. Core calls any other class's methods, so
# an override would not take even an optional new parameter.
_ONLY_CALLED = ("contract.Host.", "sdk.Accelerator.")


def describe(core: Path = CORE) -> Api:
    """Each public name, read from the source."""
    engine = griffe.load("engine", search_paths=[core], allow_inspection=False)
    api: Api = {}
    for package in "contract", "sdk":
        for name, member in engine[package].members.items():
            if member.is_alias and member.target_path.startswith(f"engine.{package}._"):
                api |= _entries(f"{package}.{name}", member.final_target)
    return dict(sorted(api.items()))


def _entries(path: str, item: Any) -> Api:
    if item.is_function:
        return {path: _function(item)}
    if not item.is_class:
        return {path: {"kind": "value", "value": str(item.value)}}
    bases = [str(base) for base in item.bases]
    is_protocol = any(base.startswith("Protocol") for base in bases)
    api: Api = {path: {"kind": "class", "bases": bases}}
    if is_record := "dataclass" in item.labels:
        api[path]["decorators"] = [str(decorator.value) for decorator in item.decorators]
    for name, member in item.members.items():
        if name.startswith("_") and name != "__call__" and (name != "__init__" or is_record):
            continue
        if member.is_function:
            entry = _function(member)
        elif "property" in member.labels:
            entry = {"kind": "property", "type": str(member.annotation)}
        elif is_record:
            entry = {"kind": "field", "type": str(member.annotation)}
            entry |= {"required": True} if member.value is None else {"default": str(member.value)}
        else:
            entry = {"kind": "attribute", "type": str(member.annotation)}
            if "class-attribute" in member.labels:
                entry["value"] = str(member.value)
        if is_protocol or "abstractmethod" in member.labels:
            entry["required"] = True
        api[f"{path}.{name}"] = entry
    return api


def _function(function: Any) -> dict[str, Any]:
    parameters = []
    for parameter in function.parameters:
        if parameter.name != "self":
            kind = parameter.kind.value.removeprefix("positional or keyword")
            text = f"{parameter.name}: {parameter.annotation}"
            text += f" = {parameter.default}" if parameter.default is not None else ""
            parameters.append(f"{text} ({kind})" if kind else text)
    kind = "async function" if "async" in function.labels else "function"
    return {"kind": kind, "parameters": parameters, "returns": str(function.returns)}


def breaking_changes(old: Api, new: Api) -> list[str]:
    changes = []
    for path in sorted(old.keys() | new.keys()):
        owner = path.rpartition(".")[0]
        if path not in new:
            if owner in new or owner not in old:
                changes.append(f"{path} was removed")
        elif path in old:
            changes += _changes(path, old[path], new[path])
        elif owner in old and new[path].get("required"):
            if new[path]["kind"] == "field":
                changes.append(f"{path} is a new field with no default")
            else:
                changes.append(f"{path} is a new member that plugins must implement")
    return changes


def _changes(path: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    if new.get("required") and not old.get("required"):
        yield f"{path} became required"
    for key, before in old.items():
        after = new.get(key)
        if key == "required" or before == after:
            continue
        if key == "parameters" and after and after[: len(before)] == before:
            is_method = path.count(".") == 2 and not path.endswith(".__init__")
            for added in after[len(before) :]:
                if is_method and not path.startswith(_ONLY_CALLED):
                    yield f"{path} has a new parameter, which plugins do not take: {added}"
                elif " = " not in added:
                    yield f"{path} has a new parameter, which plugins do not pass: {added}"
        else:
            yield f"{path} changed its {key} from {before} to {after}"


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
        sys.exit("\n".join(["These changes would break a plugin:", *changes]))
    lines = [f"  {json.dumps(path)}: {json.dumps(entry)}" for path, entry in api.items()]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
