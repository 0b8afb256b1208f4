"""Asks a target's platforms in child processes, and formats their answers."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from engine_conformance._building import BuildFailed
from engine_conformance._check import require_matching_core
from engine_conformance._child import run_child
from engine_conformance._results import UsageError
from engine_conformance._targets import Target, open_target

_TIME_LIMIT = 600.0


class NoAnswer(Exception):
    """The plugin cannot be asked. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    """Its `model_type`."""
    rung: int | None
    """None if it is refused."""
    reason: str
    needs: Sequence[str]
    """The features without which it is refused."""
    lifted_by: Sequence[str]
    """Those that would then take it to rung 1."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    platform: str
    simulated: bool
    """The device is not here, so the capabilities are those of the simulation."""
    families: Sequence[Family]


def list_families(text: str, options: Mapping[str, str]) -> list[Listing]:
    require_matching_core()
    try:
        with open_target(text) as target:
            if not target.platforms:
                raise NoAnswer("The wheel registers no platform.")
            return [_asked(target, platform, options) for platform in target.platforms]
    except BuildFailed as error:
        raise NoAnswer(f"{text} does not build:\n{error.finding.found}") from error


def as_text(listings: Sequence[Listing]) -> str:
    lines = []
    for listing in listings:
        lines.append(listing.platform + " (as simulated)" * listing.simulated + ":")
        alike = defaultdict(list)
        for family in sorted(listing.families, key=lambda family: family.rung or float("inf")):
            alike[_heading(family)].append(family.name)
        for verdict, names in alike.items():
            lines += [f"  {verdict}", textwrap.indent(textwrap.fill(", ".join(names), 90), " " * 6)]
    return "\n".join(lines)


def as_json(listings: Sequence[Listing]) -> str:
    """Its keys are public, so they are written out and do not follow the fields above."""
    platforms = [
        {
            "name": listing.platform,
            "simulated": listing.simulated,
            "families": [
                {
                    "name": family.name,
                    "rung": family.rung,
                    "reason": family.reason,
                    "needs": family.needs,
                    "lifted_by": family.lifted_by,
                }
                for family in listing.families
            ],
        }
        for listing in listings
    ]
    return json.dumps({"platforms": platforms}, indent=2)


def _asked(target: Target, platform: str, options: Mapping[str, str]) -> Listing:
    installed = target.installed(platform)
    installed = replace(installed, env={**installed.env, "HF_HUB_OFFLINE": "1"})
    arguments = [platform, json.dumps(dict(options))]
    child = run_child(
        installed, f"{__package__}._planning", arguments, check="", timeout=_TIME_LIMIT
    )
    if not child.messages:
        assert child.failure is not None
        raise NoAnswer(f"While {platform} was asked, {child.failure.found}")
    (answer,) = child.messages
    if "UsageError" in answer:
        raise UsageError(answer["UsageError"])
    if "TierUnavailable" in answer:
        raise NoAnswer(f"{platform} needs its device or a simulation:\n{answer['TierUnavailable']}")
    families = [Family(**fields) for fields in answer["families"]]
    return Listing(platform=platform, simulated=answer["simulated"], families=families)


def _heading(family: Family) -> str:
    lines = [f"{f'rung {family.rung}' if family.rung else 'refused'}: {family.reason}"]
    for purpose, features in ("to run", family.needs), ("for rung 1", family.lifted_by):
        if features:
            lines.append(f"{purpose}, add {', '.join(f'Feature.{x.upper()}' for x in features)}")
    return "\n    ".join(lines)
