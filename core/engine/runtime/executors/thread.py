"""A rank on a thread of this process."""

import threading
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from engine.runtime.executors.rank import Rank

_CLOSE_SECONDS = 30
_CLOSE_WHILE_LOADING_SECONDS = 0.5


class RankThread:
    def __init__(self, rank: Rank | None = None) -> None:
        self._rank = rank or Rank()
        self._calls: SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = SimpleQueue()
        self._load: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, name="engine-worker", daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if method == "load":
            self._load = future
        self._calls.put((future, method, arguments))
        return future

    def check_alive(self) -> None:
        """The thread outlives any error of its worker."""

    def close(self) -> None:
        self._calls.put(None)
        # A download cannot be interrupted. The thread closes its worker when that has ended.
        loading = self._load is not None and not self._load.done()
        self._thread.join(_CLOSE_WHILE_LOADING_SECONDS if loading else _CLOSE_SECONDS)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            future, method, arguments = call
            try:
                _resolve(future, getattr(self._rank, method)(*arguments))
            except BaseException as error:
                future.set_exception(error)
        self._rank.close()


def _resolve(future: Future[Any], outcome: Any) -> None:
    def follow(done: Future[Any]) -> None:
        if (error := done.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(done.result())

    if isinstance(outcome, Future):
        outcome.add_done_callback(follow)
    else:
        future.set_result(outcome)
