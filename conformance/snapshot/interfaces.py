"""The public surface that is not Python names: settings, flags, variables, HTTP and the kit's."""

import argparse
import ast
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from engine import cli
from engine._settings import Settings
from engine._speculation import SpeculativeConfig
from engine.server.app import create_app
from engine.server.metrics import Metrics
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine_conformance import _cli as kit_cli
from engine_conformance._families import _listing
from engine_conformance._report import CheckResult, ModelReport, Report, Tier, as_json
from engine_conformance._results import Finding
from engine_conformance._running import CHECKS as RUNNING_CHECKS
from engine_conformance._running import MODEL_CHECKS
from engine_conformance._selection import STATIC_IDS

Entries = Iterator[tuple[str, dict[str, Any]]]


def interfaces(core: Path) -> dict[str, dict[str, Any]]:
    return dict(
        [
            *_keywords(),
            *_command("engine", cli._parser()),
            *_variables(core),
            *_routes(create_app(ServerSettings(), ServerState()).openapi()),
            *_metrics(),
            *_command("engine-conformance", kit_cli._parser()),
            *_checks(),
        ]
    )


def _keywords() -> Entries:
    for item in fields(Settings):
        if item.name != "model":
            choices = item.metadata.get("choices")
            yield f"LLM keyword {item.name}", {"default": item.default, **_accepts(choices)}
    for item in fields(SpeculativeConfig):
        yield f"LLM keyword speculative_config.{item.name}", {"default": item.default}


def _command(name: str, parser: argparse.ArgumentParser) -> Entries:
    yield name, {}
    # A flag that is not given is None, and its setting has the default.
    settings = fields(ServerSettings) if name == "engine serve" else ()
    defaults = {item.name: item.default for item in settings}
    position = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from _command(f"{name} {word}", command)
        elif action.dest != "help":
            entry = {"values": _values(action), **_accepts(action.choices)}
            default = defaults.get(action.dest, action.default)
            if default not in (None, argparse.SUPPRESS):
                entry["default"] = str(default) if isinstance(default, Path) else default
            if action.required:
                entry["required"] = True
            position += not action.option_strings
            for spelling in action.option_strings or [f"argument-{position}"]:
                yield f"{name} {spelling}", entry


def _values(action: argparse.Action) -> object:
    if isinstance(action, argparse._AppendAction):
        return "repeated"
    return 1 if action.nargs in (None, "?") else action.nargs


def _variables(core: Path) -> Entries:
    for file in core.glob("engine/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Constant) and re.fullmatch(_VARIABLE, str(node.value)):
                yield f"variable {node.value!s}", {}


_VARIABLE = r"(ENGINE|VLLM)_[A-Z0-9_]+"


def _routes(document: dict[str, Any]) -> Entries:
    """Only names, JSON types and defaults: the rest of a schema varies with pydantic's release."""

    def alternatives(schema: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in schema:
            return alternatives(document["components"]["schemas"][schema["$ref"].split("/")[-1]])
        inner = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        return [one for each in inner for one in alternatives(each)] if inner else [schema]

    def kinds(schema: dict[str, Any]) -> Iterator[str]:
        for one in alternatives(schema):
            if values := one.get("enum") or [one[key] for key in ("const",) if key in one]:
                yield from map(repr, values)
            elif one.get("type") == "array":
                yield from (f"{kind}[]" for kind in kinds(one.get("items", {})))
            elif one.get("type") != "null":
                yield one.get("type", "any")

    def members(prefix: str, schema: dict[str, Any]) -> Entries:
        for one in alternatives(schema):
            if "items" in one:
                yield from members(prefix, one["items"])
            for name, member in one.get("properties", {}).items():
                entry = _accepts(set(kinds(member)))
                if isinstance(member.get("default"), str | int | float):
                    entry["default"] = member["default"]
                if name in one.get("required", ()):
                    entry["required"] = True
                yield prefix + name, entry
                yield from members(f"{prefix}{name}.", member)

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}"), {}
            if body := operation.get("requestBody"):
                yield from members(f"{route} ", body["content"]["application/json"]["schema"])


def _metrics() -> Entries:
    metrics = Metrics("model", [MagicMock()], Settings(model="model"))
    metrics.count_response("/health", "GET", 200)  # A family has labels only once it has a sample.
    for family in metrics.registry.collect():
        if not family.name.startswith("process_"):  # Those are prometheus-client's.
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield f"metric {family.name}", {"type": family.type, "labels": sorted(labels)}


def _checks() -> Entries:
    for id in [*STATIC_IDS, *RUNNING_CHECKS, *MODEL_CHECKS]:
        yield f"check {id}", {}
    check = CheckResult(id="", findings=(Finding(check="", expected="", found="", fix=""),))
    model = ModelReport(name="", real_weights=False, notes=())
    report = Report(target="", tiers=(Tier(name="", checks=(check,)),), model=model)
    yield from _keys("kit report ", json.loads(as_json(report)))
    family = _listing.Family(name="", rung=1, reason="", needs=(), lifted_by=())
    listing = _listing.Listing(platform="", simulated=False, families=[family])
    yield from _keys("kit families ", json.loads(_listing.as_json([listing])))


def _keys(prefix: str, table: dict[str, Any]) -> Entries:
    for key, value in table.items():
        yield prefix + key, {}
        for inner in value[:1] if isinstance(value, list) else [value]:
            if isinstance(inner, dict):
                yield from _keys(f"{prefix}{key}.", inner)


def _accepts(values: Any) -> dict[str, Any]:
    return {"accepts": sorted(values)} if values else {}
