"""Describes the machine that this process runs on."""

import os

import importlib_metadata
from packaging.utils import canonicalize_name

from engine.contract import Host


def this_host() -> Host:
    packages: dict[str, str] = {}
    for distribution in importlib_metadata.distributions():
        metadata = distribution.metadata
        # The first on the path is the one that an import finds.
        if metadata is not None and (name := metadata.get("Name")):
            packages.setdefault(canonicalize_name(name), metadata.get("Version", ""))
    return Host(
        environ=dict(os.environ),
        uid=os.geteuid(),
        gids=frozenset([os.getegid(), *os.getgroups()]),
        packages=packages,
    )
