"""Describes the machine that this process runs on."""

import os
import sys
from pathlib import Path

import importlib_metadata
from packaging.utils import canonicalize_name

from engine.contract import Host


def this_host(root: Path = Path("/")) -> Host:
    """With another `root`, only the files are another machine's."""
    packages: dict[str, str] = {}
    for distribution in importlib_metadata.distributions():
        try:
            metadata = distribution.metadata
        except FileNotFoundError:  # A folder that an interrupted pip left behind.
            continue
        # The first on the path is the one that an import finds.
        if metadata is not None and (name := metadata.get("Name")):
            packages.setdefault(canonicalize_name(name), metadata.get("Version", ""))
    return Host(
        root=root,
        environ=dict(os.environ),
        uid=os.geteuid(),
        gids=frozenset([os.getegid(), *os.getgroups()]),
        packages=packages,
        python_path=tuple(Path(folder).absolute() for folder in sys.path),
    )
