"""The kit as a test in an author's own suite."""

import os
from collections.abc import Callable, Mapping, Sequence


def conformance_test(
    target: str | os.PathLike[str],
    *,
    tiers: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
    fail_fast: bool = False,
    time_limit: float | None = None,
    model: str | os.PathLike[str] | None = None,
    real_weights: bool = False,
) -> Callable[[str], None]:
    """A pytest test with one case for each tier. Assign it to a name that starts with `test_`.

    The arguments are as for `engine-conformance check`. A tier that cannot run here is skipped,
    unless `tiers` or an id in `only` names it: then it fails. Each of the running tiers
    checks the `model`.
    """
    # Imported here: every child process of the kit imports this module.
    import pytest

    from engine_conformance._check import check
    from engine_conformance._declarations import TIERS
    from engine_conformance._report import as_text
    from engine_conformance._selection import select_checks, tier_of

    selection = select_checks(tiers, only, model=model is not None)
    chosen = selection.chosen

    @pytest.mark.parametrize("tier", [t for t in tiers or TIERS if t in map(tier_of, chosen)])
    def test_conformance(tier: str) -> None:
        of_model = bool(selection.in_tier(tier, of_model=True))
        report = check(
            os.fspath(target),
            tiers=[tier],
            options=options,
            only=[id for id in chosen if tier_of(id) == tier] if only else (),
            fail_fast=fail_fast,
            time_limit=time_limit,
            model=os.fspath(model) if model is not None and of_model else None,
            real_weights=real_weights and of_model,
        )
        if (reason := report.tiers[0].unavailable) and tier not in selection.named_tiers:
            pytest.skip(reason)
        if not report.passed:
            pytest.fail(as_text(report), pytrace=False)
        print(as_text(report))

    return test_conformance
