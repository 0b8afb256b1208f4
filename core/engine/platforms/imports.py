"""Finds out why torch or an SDK cannot be imported."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from engine.contract import Host
from engine.platforms.installed import entry_points

_SECONDS = 120
_MAX_CHARACTERS = 600
_MARK = "engine-import-errors:"
# It imports nothing of the engine, which need not be on the host's path.
_IMPORT_SCRIPT = f"""
import importlib, json, os, sys
try:
    importlib.import_module(sys.argv[1])
except BaseException as error:
    chain = [f"{{type(e).__name__}}: {{e}}" for e in (error, error.__cause__) if e]
    print("\\n{_MARK}" + json.dumps(chain), flush=True)
    os._exit(1)
os._exit(0)
"""


def import_error(host: Host, module: str, environ: Mapping[str, str]) -> str | None:
    """Tries it in another process, which may crash or hang. A mock host has no modules."""
    if not host.python_path:
        return None
    path = os.pathsep.join(map(str, host.python_path))
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", _IMPORT_SCRIPT, module],
            env={**host.environ, **environ, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"`import {module}` did not finish in {_SECONDS} s"
    if result.returncode == 0:
        return None
    if _MARK in result.stdout:
        return _failure(module, json.loads(result.stdout.rpartition(_MARK)[2].splitlines()[0]))
    code = result.returncode
    ending = f"killed by signal {-code}" if code < 0 else f"exit status {code}"
    return _failure(module, [" ".join([ending, result.stderr[-_MAX_CHARACTERS // 2 :]])])


def torch_remedy(host: Host, error: str) -> str:
    """torch imports vendors' extensions by itself, and fails if one of them does."""
    extensions = entry_points("torch.backends")
    if names := [e.dist.name for e in extensions if e.dist and e.name in error]:
        return (
            f"set up the SDK of {' and '.join(names)}; or, to run without its device: "
            f"export TORCH_DEVICE_BACKEND_AUTOLOAD=0, or: pip uninstall {' '.join(names)}"
        )
    version = host.packages.get("torch", "")
    release, _, build = version.partition("+")
    wanted = f"torch=={release}" if release else "torch"
    index = f" --index-url https://download.pytorch.org/whl/{build}" if build else ""
    return f"pip install --force-reinstall {wanted}{index}"


def _failure(module: str, chain: list[str]) -> str:
    lines = (" ".join(text.split())[:_MAX_CHARACTERS].rstrip(".") for text in chain)
    return f"`import {module}` fails with {', caused by '.join(lines)}"
