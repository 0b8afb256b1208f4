"""Builds a source folder as a release would: the sdist, and the wheel from that."""

import subprocess
import sys
from pathlib import Path

import build

from engine_conformance._results import Finding

_TIME_LIMIT = 1800


class BuildFailed(Exception):
    def __init__(self, output: str) -> None:
        super().__init__(output)
        self.finding = Finding(
            check="static.build",
            expected="the folder builds an sdist, and that builds a wheel",
            found="\n".join(output.splitlines()[-15:]),
            fix="Run `python -m build` in the folder, and fix what it reports.",
            file="pyproject.toml",
        )


def build_wheel(source: Path, out: Path) -> Path:
    command = [sys.executable, "-m", "build", "--outdir", str(out), str(source)]
    try:
        # With the backend at hand, the build is quick and needs no network.
        needed = build.ProjectBuilder(source).build_system_requires
        if not any(any(build.check_dependency(requirement)) for requirement in needed):
            command += ["--no-isolation", "--skip-dependency-check"]
        out.mkdir()
        subprocess.run(
            command,
            cwd=out,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_TIME_LIMIT,
            check=True,
        )
    except subprocess.CalledProcessError as error:
        raise BuildFailed(error.output) from error
    except (build.BuildException, subprocess.TimeoutExpired, ValueError) as error:
        raise BuildFailed(str(error)) from error
    return next(out.glob("*.whl"))
