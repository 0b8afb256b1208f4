"""Runs a plugin's code in a child process, so that a crash, an exit or a hang is a finding.

The child calls `send` for each result. What it sent before it died is kept.
"""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_conformance._results import Finding, Installed

CHANNEL = "_ENGINE_CONFORMANCE_CHANNEL"
_TAIL_LINES = 15


@dataclass(frozen=True, kw_only=True)
class ChildRun:
    """What a child sent, and the finding if it did not reach its end."""

    messages: list[Any]
    failure: Finding | None


def send(message: object) -> None:
    """In the child: hand a JSON value to the parent. A file, since plugins print."""
    with Path(os.environ[CHANNEL]).open("a", encoding="utf-8") as channel:
        channel.write(json.dumps({"message": message}) + "\n")


def run_child(
    installed: Installed, module: str, args: Sequence[str] = (), *, check: str, timeout: float
) -> ChildRun:
    """Run `module` as `python -m` would, and afterwards end every process that it started."""
    with tempfile.TemporaryDirectory() as folder:
        channel, log = Path(folder, "channel"), Path(folder, "log")
        channel.touch()
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", __name__, module, *args],
                env={**installed.env, CHANNEL: str(channel)},
                cwd=installed.cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        ending = _wait(child, timeout)
        # A killed child may leave half a line, which is the part after the last newline.
        sent = [json.loads(line) for line in channel.read_text("utf-8").split("\n")[:-1]]
        tail = log.read_text("utf-8", "replace").splitlines()[-_TAIL_LINES:]
    messages = [entry["message"] for entry in sent if entry]
    if {} in sent and child.returncode == 0:
        return ChildRun(messages=messages, failure=None)
    failure = Finding(
        check=check,
        expected="the plugin's code returns or raises an exception",
        found="\n".join([f"the process {ending}", *tail]),
        fix="Remove the exit, crash or endless wait; raise an exception to report a failure.",
    )
    return ChildRun(messages=messages, failure=failure)


def _wait(child: subprocess.Popen[bytes], timeout: float) -> str:
    """Wait for the child, and say how it ended."""
    try:
        status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGTERM)  # makes it print where it is
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(2)
        return f"was still running after {timeout:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited early with status {status}"


if __name__ == "__main__":
    import runpy

    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    _path = Path(os.environ[CHANNEL])
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    # An empty entry marks the end, which tells a plugin's `exit(0)` from success.
    with _path.open("a", encoding="utf-8") as _channel:
        _channel.write("{}\n")
