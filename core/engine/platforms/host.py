"""Describes the machine that this process runs on."""

import os
import re
import sys
from pathlib import Path

import importlib_metadata
from packaging.utils import canonicalize_name

from engine.contract import Host

_FIELD = re.compile(r"^(Name|Version): *(\S+)", re.MULTILINE)


def this_host(root: Path = Path("/")) -> Host:
    """With another `root`, only the files are another machine's."""
    packages: dict[str, str] = {}
    for distribution in importlib_metadata.distributions():
        # Parsing all of each file would take a tenth of a second in all.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
        header = (text or distribution.read_text("") or "").partition("\n\n")[0]
        fields = dict(_FIELD.findall(header))
        # The first on the path is the one that an import finds.
        if name := fields.get("Name"):  # A folder that an interrupted pip left behind has none.
            packages.setdefault(canonicalize_name(name), fields.get("Version", ""))
    return Host(
        root=root,
        environ=dict(os.environ),
        uid=os.geteuid(),
        gids=frozenset([os.getegid(), *os.getgroups()]),
        packages=packages,
        python_path=tuple(Path(folder).absolute() for folder in sys.path),
    )
