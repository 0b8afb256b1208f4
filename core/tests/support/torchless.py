"""A platform that needs no torch and builds no model, as one with a warm cache of its own."""

from concurrent.futures import Future

import numpy as np

from engine.contract import CacheBudget, StepResult, Worker, hookimpl
from engine.cpu import CpuPlatform


class CountingWorker(Worker):
    """The next token is the last one plus 1."""

    def load(self, model):
        assert model.spec.layers and model.fingerprint
        self._vocab_size = model.spec.vocab_size
        return CacheBudget(free_bytes=1 << 12, block_bytes=1)

    def allocate(self, plan):
        pass

    def forward(self, batch):
        self._next = (batch.token_ids[batch.logit_rows] + 1) % self._vocab_size

    def sample(self, sampling):
        result = Future()
        result.set_result(StepResult(token_ids=self._next.astype(np.int32)))
        return result

    def close(self):
        pass


class Platform(CpuPlatform):
    def capabilities(self, probe, model, config):
        offered = super().capabilities(probe, model, config)
        return type(offered)(dtypes=offered.dtypes, block_size=offered.block_size)

    def create_worker(self, config):
        return CountingWorker()


@hookimpl
def engine_platform():
    return Platform()
