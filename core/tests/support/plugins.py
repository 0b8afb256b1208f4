"""Plugins that exist only for one test, and the one that may be missing."""

import textwrap
from pathlib import Path

import pytest

from engine.platforms.discovery import installed_plugins

# It is left out where there is no C++ compiler.
HAS_NATIVE = "native" in installed_plugins()
NATIVE = pytest.param("native", marks=pytest.mark.skipif(not HAS_NATIVE, reason="it is not built"))


def install_plugin(folder, name, source, requires="core>=1.1,<2", distribution=None):
    """Lay a distribution out in `folder`, which the test puts on the path."""
    module = (distribution or f"engine-{name}").replace("-", "_")
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    info = folder / f"{module}-0.3.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {module.replace('_', '-')}\nVersion: 0.3\n"
        f"Requires-Dist: {requires}\n"
    )
    (info / "entry_points.txt").write_text(f"[engine.plugins.v1]\n{name} = {module}\n")


def install_frozen_numpy(folder, monkeypatch):
    """The platform `frozen-numpy`, which was written for 1.0 with its own worker and ops."""
    source = Path(__file__).parents[3] / "conformance/frozen/engine-frozen-numpy/src"
    shim = "from engine_frozen_numpy import *"
    install_plugin(folder, "frozen-numpy", shim, requires="core>=1.0,<2", distribution="shim")
    for path in (folder, source):
        monkeypatch.syspath_prepend(path)


def cpu_variant(body="pass"):
    """The source of a plugin that is the cpu platform, but for the methods in `body`."""
    return (
        "from dataclasses import replace\n"
        "from engine.contract import *\n"
        "from engine.cpu import CpuPlatform\n"
        f"class Platform(CpuPlatform):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        "@hookimpl\n"
        "def engine_platform():\n"
        "    return Platform()\n"
    )
