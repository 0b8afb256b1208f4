"""Reads entry points one distribution at a time, so that a damaged one hides no other."""

import logging
from collections.abc import Iterator
from functools import cache

import importlib_metadata
from importlib_metadata import EntryPoint
from packaging.utils import canonicalize_name

logger = logging.getLogger(__name__)


def entry_points(group: str) -> Iterator[EntryPoint]:
    """Of two distributions with one name, the first on the path counts, as for an import."""
    seen: set[str] = set()
    for distribution in importlib_metadata.distributions():
        try:
            found = distribution.entry_points.select(group=group)
        except (TypeError, ValueError):
            found = None
        if found is not None and not found:
            continue  # Skipped before reading its name, since parsing metadata is slow.
        try:
            name = canonicalize_name(distribution.name)
        except (FileNotFoundError, KeyError, TypeError):  # What an interrupted pip left behind.
            continue
        if name in seen:
            continue
        seen.add(name)
        if found is None:
            _warn_once(name, str(distribution.locate_file("")))
        else:
            yield from found


@cache
def _warn_once(name: str, folder: str) -> None:
    logger.warning(
        "The entry_points.txt of %s (in %s) is malformed. Any platform in it is left out, and "
        "`import torch` may fail. Fix: install that package again, or uninstall it.",
        name,
        folder,
    )
