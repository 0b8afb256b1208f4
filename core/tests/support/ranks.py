"""Worker processes that outlive an `LLM`, since each new one would import torch again."""

from contextlib import contextmanager

import pytest

from engine.runtime.executors import launch
from engine.runtime.executors.process import RankProcess


@contextmanager
def reused_processes():
    started, idle = [], {}

    class Borrowed:
        def __init__(self, environment, *more):
            self._shelf = idle.setdefault((frozenset(environment.items()), more), [])
            if not self._shelf:
                started.append(RankProcess(environment, *more))
                self._shelf.append(started[-1])
            self._process = self._shelf.pop()
            self._calls = []
            self.check_alive = self._process.check_alive

        def call(self, *call):
            self._calls.append(self._process.call(*call))
            return self._calls[-1]

        def close(self):
            if self._shelf is None:
                return
            if all(call.done() and not call.exception() for call in self._calls):
                self._process.call("close")
                self._shelf.append(self._process)
            self._shelf = None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "RankProcess", Borrowed)
        try:
            yield
        finally:
            for process in started:
                process.close()
