"""Every module of every distribution can be imported, and lint watches what plugins import."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/src/*/__init__.py"))
PACKAGES = [ROOT / "core/engine", ROOT / "conformance/src/engine_conformance", *PLUGINS]


@pytest.mark.slow
def test_every_module_imports():
    modules = [
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for package in PACKAGES
        for path in sorted(package.rglob("*.py"))
        if path.stem != "__main__"
    ]
    code = "\n".join(f"import {module}" for module in modules)
    # Without CI=true, importing openvino sends telemetry.
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "CI": "true"}, check=True)


def test_lint_watches_every_plugin():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (contract,) = [c for c in linter["contracts"] if c.get("forbidden_modules") == ["engine"]]
    assert set(contract["source_modules"]) == {plugin.name for plugin in PLUGINS}
