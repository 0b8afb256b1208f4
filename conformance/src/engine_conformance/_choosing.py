"""Which checks `--only` chooses."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from engine_conformance._declarations import TIERS
from engine_conformance._results import WrongCall


def chosen_checks(only: Sequence[str], ids: Collection[str], tiers: Collection[str]) -> set[str]:
    """Of all `ids`, those in these tiers that any name in `only` stands for; or all, if none."""
    in_tiers = {id for id in ids if tier_of(id) in tiers}
    chosen = set()
    for name in only:
        named = {id for id in ids if name in _names_of(id)}
        if not named:
            raise WrongCall(f"--only {name}: no check has this id or prefix. {_advice(name, ids)}")
        if not named & in_tiers:
            homes = " or ".join(f"--tier {tier}" for tier in TIERS if tier in map(tier_of, named))
            raise WrongCall(f"--only {name} names no check of the chosen tiers. Add {homes}.")
        chosen |= named & in_tiers
    return chosen if only else in_tiers


def tier_of(id: str) -> str:
    return id.partition(".")[0]


def _names_of(id: str) -> set[str]:
    """`device.ops.rope` is also `ops.rope`, and part of `ops`, `device.ops` and `device`."""
    words = id.split(".")
    return {".".join(words[i:j]) for i in (0, 1) for j in range(i + 1, len(words) + 1)}


def _advice(name: str, ids: Collection[str]) -> str:
    names = {each for id in ids for each in _names_of(id)}
    if tier_of(name) not in TIERS:
        names = {each for each in names if tier_of(each) not in TIERS}
    containing = sorted(each for each in names if name and name in each)
    near = list(dict.fromkeys([*containing, *get_close_matches(name, sorted(names))]))[:5]
    if near:
        return f"Did you mean {', '.join(near)}?"
    prefixes = sorted({each.partition(".")[0] for each in names if "." in each})
    return f"The prefixes are: {', '.join(prefixes)}."
