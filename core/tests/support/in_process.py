"""The server on a thread of this process, which starts far sooner than `engine serve`."""

import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from engine._settings import Settings
from engine.runtime.request import OutputProcessor
from engine.runtime.start import start_engine
from engine.server.metrics import Metrics
from engine.server.run import _http
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine.server.transport.listening import listen, url_of


@contextmanager
def serving(model, name, key):
    engine_settings = Settings(model=model, platform="cpu", kv_cache_memory_bytes=2**20)
    settings = ServerSettings(port=0, api_key=[key])
    engine = start_engine(engine_settings)
    metrics = Metrics(name, engine.replicas, engine_settings)
    state = ServerState(Service(engine.intake, engine.loop, model, [name], metrics))
    with closing(engine.loop), listen(settings) as listener, _http(listener, settings, state):
        yield SimpleNamespace(url=url_of(listener, settings), engine=engine, service=state.service)


@contextmanager
def held_at_second_token(error=None):
    """The step loop waits there until the block ends, and then raises `error`, if given."""
    release, advance = threading.Event(), OutputProcessor.advance

    def held(choice, progress, result):
        if len(choice.sequence.output) > 1:
            release.wait(60)
            if error:
                raise error
        return advance(choice, progress, result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputProcessor, "advance", held)
        try:
            yield release
        finally:
            release.set()
