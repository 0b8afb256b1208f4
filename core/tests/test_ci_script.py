"""`.ci/run` on machines that lack tools, with a `./dev` that only prints its task."""

import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = {"git", "g++", "ip", "qemu-aarch64", "aarch64-linux-gnu-g++", "micromamba"}
TASKS = ["lint", "test", "slow", "clients", "peers"]
MICROMAMBA_TASKS = ["formats", "pythons", "neuron_xla"]


@pytest.fixture
def run_ci(tmp_path):
    def script(path, body=""):
        (tmp_path / path).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / path).chmod(0o755)

    def run(tools, failing="none"):
        shutil.copytree(Path(__file__).parents[2] / ".ci", tmp_path / ".ci")
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/dirname").symlink_to(shutil.which("dirname"))
        (tmp_path / "Python.h").touch()
        script("bin/python3", f"echo {tmp_path}")
        script("bin/id", "echo 0")
        script("dev", f'echo "task $1 $CI"; [ "$1" != {failing} ]')
        for tool in tools:
            script(f"bin/{tool}")
        done = subprocess.run(
            [shutil.which("bash"), tmp_path / ".ci/run"],
            env={"PATH": str(tmp_path / "bin"), "CI": "true"},
            capture_output=True,
            text=True,
        )
        lines = done.stdout.splitlines()
        tasks = [line.removeprefix("task ").strip() for line in lines if line.startswith("task ")]
        return done.returncode, tasks, "\n".join(lines[len(tasks) :])

    return run


def test_with_every_tool_every_task_runs_and_none_may_skip_for_a_tool(run_ci):
    tasks = [f"{task} true" for task in TASKS + MICROMAMBA_TASKS]
    assert run_ci(TOOLS) == (0, tasks, "Every task passed.")


def test_without_micromamba_the_other_tasks_run(run_ci):
    status, tasks, summary = run_ci(TOOLS - {"micromamba"})
    assert (status, tasks) == (0, [f"{task} true" for task in TASKS])
    assert "NOT CHECKED" in summary and all(task in summary for task in MICROMAMBA_TASKS)


def test_with_python_alone_each_gap_is_named(run_ci):
    status, tasks, summary = run_ci(set())
    assert (status, tasks) == (0, TASKS)
    assert all(tool in summary for tool in ("g++ and", "iproute2", "qemu", "git", "micromamba"))


def test_a_failed_task_ends_the_run(run_ci):
    assert run_ci(TOOLS, failing="test") == (1, ["lint true", "test true"], "")
