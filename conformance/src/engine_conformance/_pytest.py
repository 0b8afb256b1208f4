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
) -> Callable[[str], None]:
    """A pytest test with one case for each tier. Assign it to a name that starts with `test_`.

    The arguments are as for `engine-conformance check`. A tier that cannot run here is skipped,
    unless `tiers` or an id in `only` names it: then it fails.
    """
    # Imported here: every child process of the kit imports this module.
    import pytest

    from engine_conformance._check import check, choose
    from engine_conformance._choosing import tier_of
    from engine_conformance._declarations import TIERS
    from engine_conformance._report import as_text

    chosen, required = choose(tiers, only), {*tiers, *map(tier_of, only)}

    @pytest.mark.parametrize("tier", [t for t in tiers or TIERS if t in map(tier_of, chosen)])
    def test_conformance(tier: str) -> None:
        report = check(
            os.fspath(target),
            tiers=[tier],
            options=options,
            only=[id for id in chosen if tier_of(id) == tier] if only else (),
            fail_fast=fail_fast,
            time_limit=time_limit,
        )
        if (reason := report.tiers[0].unavailable) and tier not in required:
            pytest.skip(reason)
        if not report.passed:
            pytest.fail(as_text(report), pytrace=False)
        print(as_text(report))

    return test_conformance
