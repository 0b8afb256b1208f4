"""The kit as a test in an author's own suite."""

import os
from collections.abc import Callable, Mapping, Sequence


def conformance_test(
    target: str | os.PathLike[str],
    *,
    tiers: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
) -> Callable[[str], None]:
    """A pytest test with one case for each tier. Assign it to a name that starts with `test_`.

    `target` and `options` are as for `engine-conformance check`. A tier that cannot run here is
    skipped, unless `tiers` names it: then it fails.
    """
    # Imported here: every child process of the kit imports this module.
    import pytest

    from engine_conformance._check import check
    from engine_conformance._declarations import TIERS
    from engine_conformance._report import as_text

    @pytest.mark.parametrize("tier", list(tiers or TIERS))
    def test_conformance(tier: str) -> None:
        report = check(os.fspath(target), tiers=[tier], options=options)
        if (reason := report.tiers[0].unavailable) and not tiers:
            pytest.skip(reason)
        if not report.passed:
            pytest.fail(as_text(report), pytrace=False)
        print(as_text(report))

    return test_conformance
