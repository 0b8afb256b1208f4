"""Runs a mutant in a fork, which has torch imported already, under limits on time and memory."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

_MAX_BYTES = 4 << 30
_IDLE_SECONDS = 30


class Died(Exception):
    """The child raised, crashed, hung or took too much memory."""


def forked(steps: Callable[[], Iterator[Any]], seconds: float) -> Iterator[Any]:
    """What `steps` yields in a child. Each step may take so many seconds of CPU time.

    Wall time would call a correct run hung on a busy machine.
    """
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send_steps, args=(steps, writer))
    child.start()
    writer.close()
    process = psutil.Process(child.pid)
    try:
        while True:
            _await_step(reader, process, seconds)
            try:
                kind, value = reader.recv()
            except EOFError:
                child.join(5)
                raise Died(f"the process ended with status {child.exitcode}") from None
            if kind == "raised":
                raise Died(value)
            if kind == "end":
                return
            yield value
    finally:
        for member in _family(process):
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        child.join()
        reader.close()


def _send_steps(steps: Callable[[], Iterator[Any]], writer: Connection) -> None:
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        for value in steps():
            writer.send(("step", value))
    except BaseException as error:
        writer.send(("raised", f"{type(error).__name__}: {error}"))
    else:
        writer.send(("end", None))


def _await_step(reader: Connection, process: psutil.Process, seconds: float) -> None:
    start = worked = _usage(process)[0]
    worked_at = time.monotonic()
    while not reader.poll(0.25):
        cpu, resident = _usage(process)
        if abs(cpu - worked) > 0.5:
            worked, worked_at = cpu, time.monotonic()
        if resident > _MAX_BYTES:
            raise Died(f"over the limit of {_MAX_BYTES >> 30} GiB")
        if cpu - start > seconds:
            raise Died(f"over the limit of {seconds:.0f} s")
        if time.monotonic() - worked_at > _IDLE_SECONDS:
            raise Died(f"idle for {_IDLE_SECONDS} s")


def _usage(process: psutil.Process) -> tuple[float, int]:
    """The CPU seconds and resident bytes of the process and its descendants."""
    cpu, resident = 0.0, 0
    for member in _family(process):
        with suppress(psutil.NoSuchProcess):
            cpu += sum(member.cpu_times()[:4])
            resident += member.memory_info().rss
    return cpu, resident


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [*process.children(recursive=True), process]
    except psutil.NoSuchProcess:
        return []
