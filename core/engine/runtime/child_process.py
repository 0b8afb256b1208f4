"""What the workers' processes and the image process have in common."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

_STDERR = 2


def start_module(
    module: str, sockets: Sequence[socket.socket], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Runs it with the sockets' descriptors as its arguments.

    Unlike multiprocessing's spawn, this does not run the user's script again.
    """
    descriptors = [item.fileno() for item in sockets]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors)],
        pass_fds=descriptors,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        stdin=subprocess.DEVNULL,
        stdout=_STDERR,  # Standard output is for results.
        start_new_session=True,  # Ctrl-C is for the parent, which may drain first.
    )


def ignore_stop_signals() -> None:
    """systemd and Slurm signal every process of a job, and the parent needs this one to drain."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
