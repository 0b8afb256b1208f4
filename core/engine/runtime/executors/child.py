"""The main program of a rank's own process. It ends when its parent says so, or is gone."""

import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from engine.runtime.child_process import ignore_stop_signals
from engine.runtime.executors.messages import pack_reply, start_call
from engine.runtime.executors.thread import RankThread
from engine.runtime.logs import log_to_stderr


def main(connection: Connection) -> None:
    ignore_stop_signals()
    log_to_stderr()
    rank = RankThread()
    pending: SimpleQueue[Future[Any]] = SimpleQueue()
    threading.Thread(target=_send_replies, args=(connection, pending), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while message := connection.recv_bytes():
            pending.put(start_call(message, rank.call))
        rank.close()


def _send_replies(connection: Connection, pending: SimpleQueue[Future[Any]]) -> None:
    with suppress(ConnectionError):
        while True:
            connection.send_bytes(pack_reply(pending.get()))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    # The worker may be in the middle of a step, and a normal exit would free its memory.
    os._exit(0)
