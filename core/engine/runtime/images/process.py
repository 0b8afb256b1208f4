"""The image process, as its parent sees it.

In a process of their own, decoders and the tower do not compete for the step loop's GIL, and a
crash of theirs ends only the requests whose images they had.
"""

import socket
import subprocess
import threading
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from engine._errors import EngineDeadError
from engine.contract import EngineError
from engine.runtime.child_process import describe_exit, start_module
from engine.runtime.images.messages import ImageConfig, Layout, receive, send

_LAYOUTS, _ENCODINGS = 0, 1


class ImageProcess:
    """It starts at the first call, and again after a crash. Calls block, on any thread."""

    def __init__(self, config: ImageConfig) -> None:
        self._config, self._closed = config, False
        self._process: subprocess.Popen[bytes] | None = None
        self._links: list[socket.socket] = []
        self._starting, self._locks = threading.Lock(), (threading.Lock(), threading.Lock())

    def layout(self, content: bytes) -> Layout:
        return cast(Layout, self._call(_LAYOUTS, content))

    def encode(self, content: bytes) -> NDArray[np.float32]:
        return cast("NDArray[np.float32]", self._call(_ENCODINGS, content))

    def close(self) -> None:
        with self._starting:
            self._closed = True
            self._stop()

    def _call(self, which: int, content: bytes) -> Any:
        with self._locks[which]:
            process, links = self._running()
            try:
                send(links[which], content)
                reply = receive(links[which])
            except BaseException as error:
                process.kill()  # Also at Ctrl-C, or the next call would get this one's reply.
                status = process.wait()
                if isinstance(error, EOFError | OSError):
                    raise _crash_error(status) from error
                raise
        if isinstance(reply, EngineError):
            raise reply
        return reply

    def _running(self) -> tuple[subprocess.Popen[bytes], list[socket.socket]]:
        with self._starting:
            if self._closed:
                raise EngineDeadError("The engine is closed. Start another.")
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = self._start()
            return self._process, self._links

    def _start(self) -> subprocess.Popen[bytes]:
        pairs = socket.socketpair(), socket.socketpair()
        self._links = [ours for ours, _ in pairs]
        with pairs[0][1], pairs[1][1]:
            # An OpenMP thread that spins would take a core from the workers.
            environment = {"OMP_WAIT_POLICY": "PASSIVE"}
            sockets = [theirs for _, theirs in pairs]
            process = start_module(f"{__package__}.child", sockets, environment)
            send(self._links[_LAYOUTS], self._config)
        return process

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        for link in self._links:
            link.close()


def _crash_error(status: int) -> EngineError:
    return EngineError(
        f"The image process {describe_exit(status)}. Signal 9 usually means that memory ran out. "
        "Send the request again, if need be with smaller images."
    )
