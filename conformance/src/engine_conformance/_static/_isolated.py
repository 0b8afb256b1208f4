"""Has pip resolve the plugin with core, as if nothing were installed."""

import subprocess
import sys
import zipfile
from collections.abc import Iterator
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from engine_conformance._environment import needed_by
from engine_conformance._results import Finding
from engine_conformance._targets import Target

CHECK = "static.resolve"
_TIME_LIMIT = 1800


def unresolved(target: Target) -> Iterator[Finding]:
    plugin = target.wheel.distribution
    # What was installed from a folder or a URL is on no index, or is a stranger's there.
    local = {n: d for n, d in needed_by(plugin).items() if d.read_text("direct_url.json")}
    local |= {"core": distribution("core"), target.wheel.name: plugin}
    wheels = [_metadata_wheel(each, target.scratch) for each in local.values()]
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed"]
    try:
        subprocess.run(
            [*command, "--disable-pip-version-check", "--no-input", *wheels],
            cwd=target.scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_TIME_LIMIT,
            check=True,
        )
    except subprocess.TimeoutExpired:
        found = f"pip found no answer in {_TIME_LIMIT} s"
    except subprocess.CalledProcessError as error:
        found = error.output[max(0, error.output.find("ERROR")) :].strip()
    else:
        return
    yield Finding(
        check=CHECK,
        expected="pip can install the plugin together with core",
        found=found,
        fix="Widen the requirement that pip names. For a vendor's index, set PIP_EXTRA_INDEX_URL.",
        file=target.wheel.metadata_file,
    )


def _metadata_wheel(original: Distribution, folder: Path) -> Path:
    """A wheel with the same requirements, and no code."""
    stem = f"{canonicalize_name(original.name).replace('-', '_')}-{original.version}"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", original.read_text("METADATA") or "")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return path
