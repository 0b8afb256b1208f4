"""Which checks a call asks for, by `--tier`, `--only`, `--isolated` and `--model`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from engine_conformance._declarations import TIERS
from engine_conformance._results import UsageError
from engine_conformance._static._tier import CHECKS as STATIC_CHECKS

_BUILD, _RESOLVE = "static.build", "static.resolve"
STATIC_IDS = (*STATIC_CHECKS, _BUILD, _RESOLVE)


@dataclass(frozen=True, kw_only=True)
class CheckSelection:
    """Its ids begin with their tier."""

    chosen: tuple[str, ...]
    left_out: tuple[str, ...]
    """Those that would run but for `--only`."""
    named_tiers: frozenset[str]
    """These must run."""
    model_ids: frozenset[str]
    """All that need `--model`, chosen or not."""

    def in_tier(self, tier: str, of_model: bool) -> list[str]:
        own = (id for id in self.chosen if tier_of(id) == tier)
        return [id for id in own if (id in self.model_ids) == of_model]


def select_checks(
    tiers: Sequence[str], only: Sequence[str], isolated: bool = False, model: bool = False
) -> CheckSelection:
    from engine_conformance._running import CHECKS, MODEL_CHECKS

    if unknown := set(tiers) - set(TIERS):
        raise UsageError(f"There is no tier {min(unknown)!r}. Use one of: {', '.join(TIERS)}.")
    running, model_ids = (
        [f"{tier}.{id}" for tier in ("simulated", "device") for id in catalog]
        for catalog in (CHECKS, MODEL_CHECKS)
    )
    every = [*STATIC_IDS, *running, *model_ids]
    lacking = {id: "--model NAME" for id in model_ids if not model}
    lacking |= {} if isolated else {_RESOLVE: "--isolated"}
    lacking |= {id: f"--tier {tier_of(id)}" for id in every if tier_of(id) not in (tiers or TIERS)}
    possible = [id for id in every if id not in lacking]
    for name in only:
        named = [id for id in every if name in _names_of(id)]
        if not named:
            raise UsageError(
                f"--only {name}: no check has this id or prefix. {_advice(name, every)}"
            )
        if all(id in lacking for id in named):
            flags = " or ".join(dict.fromkeys(lacking[id] for id in named))
            raise UsageError(f"--only {name} names no check that this call runs. Add {flags}.")
    chosen = tuple(id for id in possible if not only or _names_of(id) & set(only))
    if isolated and _RESOLVE not in chosen:
        flag = lacking.get(_RESOLVE, f"--only {_RESOLVE}")
        raise UsageError(f"--isolated belongs to the static tier's {_RESOLVE}. Add {flag}.")
    if model and not set(model_ids) & set(chosen):
        flag = "--only model" if set(model_ids) & set(possible) else "--tier device"
        raise UsageError(f"This call runs no check of --model. Add {flag}.")
    return CheckSelection(
        chosen=chosen,
        left_out=tuple(id for id in possible if id not in chosen and id != _BUILD),
        named_tiers=frozenset({*tiers, *map(tier_of, only)}.intersection(TIERS)),
        model_ids=frozenset(model_ids),
    )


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
