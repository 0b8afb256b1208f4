"""Every development task. `./dev TASK` sets up the one environment that they share."""

import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECTS = [
    path.parent
    for pattern in ("conformance/pyproject.toml", "plugins/*/pyproject.toml")
    for path in sorted(Path().glob(pattern))
]


@nox.session(default=False)
def serve(session: nox.Session) -> None:
    """Serve a small model. Flags of `engine serve` may follow `--`."""
    session.run("engine", "serve", SMALL_MODEL, *session.posargs)


@nox.session
def test(session: nox.Session) -> None:
    """The everyday tests. Arguments of pytest may follow `--`."""
    session.run("pytest", "-m", "not slow", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The tests that take minutes, such as installing the built wheels."""
    session.run("pytest", "-m", "slow", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the direction of imports."""
    session.run("ruff", "check", ".", "dev")
    session.run("ruff", "format", "--check", ".", "dev")
    session.run("mypy", "core/engine", *(str(project / "src") for project in PROJECTS))
    session.run("lint-imports")


@nox.session(default=False)
def wheels(session: nox.Session) -> None:
    """Build each distribution's sdist, and its wheel from that, into dist/."""
    shutil.rmtree("dist", ignore_errors=True)
    for project in [Path(), *PROJECTS]:
        session.run("python", "-m", "build", "--no-isolation", "--outdir", "dist", str(project))
