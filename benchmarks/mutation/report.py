"""A mutant's result, and the tables that results make."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

_EFFECTS = {
    "wrong": "silent wrong result",
    "crash": "crash or hang",
    "rounding": "within rounding",
    "same": "no change",
}


@dataclass(frozen=True, kw_only=True)
class Result:
    plugin: str
    id: str
    place: str
    kind: str
    change: str
    effect: str
    """On the real model: one of `_EFFECTS`."""
    seen: str
    checked: bool = False
    """Whether the kit ran on it."""
    caught_by: str | None = None
    found: str = ""
    seconds: float = 0
    """Of CPU time."""

    @property
    def changes_result(self) -> bool:
        return self.effect in ("wrong", "crash")

    @property
    def survived(self) -> bool:
        return self.checked and not self.caught_by


def lines(results: Sequence[Result], sites: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    """`sites` has each plugin's count of mutants on lines that run, and on lines that never do."""
    yield (
        "| Plugin | Mutants | On lines never run | Sampled | Change a result, caught "
        + "".join(f"| {title.capitalize()} " for title in _EFFECTS.values())
        + "|"
    )
    yield "|---" * (5 + len(_EFFECTS)) + "|"
    totals = tuple(map(sum, zip(*sites.values(), strict=True)))
    for plugin, (run, never_run) in {**sites, "all": totals}.items():
        own = [result for result in results if plugin in (result.plugin, "all")]
        groups = [[result for result in own if result.changes_result]]
        groups += [[result for result in own if result.effect == effect] for effect in _EFFECTS]
        cells = [plugin, run + never_run, never_run, len(own), *map(_share, groups)]
        yield f"| {' | '.join(map(str, cells))} |"
    catches = Counter(result.caught_by for result in results if result.caught_by)
    yield "\nFirst to catch: " + ", ".join(f"{id} {n}" for id, n in catches.most_common())
    for effect, title in _EFFECTS.items():
        if left := [r for r in results if r.effect == effect and not r.caught_by]:
            yield f"\nNot caught, {title}:"
        for result in left:
            notes = filter(None, [result.seen, "" if result.checked else "the kit did not run"])
            yield f"  {result.id} {result.place}  {result.change}  ({'; '.join(notes)})"


def _share(results: Sequence[Result]) -> str:
    checked = [result for result in results if result.checked]
    caught = sum(not result.survived for result in checked)
    parts = [f"{caught} of {len(checked)} ({caught / len(checked):.0%})"] if checked else []
    if len(checked) < len(results):
        parts.append(f"{len(results) - len(checked)} not checked")
    return ", ".join(parts) or "0"
