"""A platform whose model says what the prompt tells it to, behind the real scheduler and cache.

Its KV cache holds token ids, so a wrong prefix hit would show as a wrong answer.
`python -m support.mock_model COMMAND...` serves it while that command runs, at `$SERVER_URL`, and a
tiny embedder at `$EMBEDDER_URL`.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from engine.contract import (
    CacheBudget,
    Capabilities,
    Device,
    PlatformInterface,
    Probe,
    Status,
    StepResult,
    Worker,
    hookimpl,
)

from support.apis import CONTEXT, FAULT, KEY

_BLOCK, _BLOCKS = 16, 2048
# It writes a past turn as the model wrote it, so the next prompt begins with the last answer.
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


class MockWorker(Worker):
    def __init__(self, config):
        self._tokenizer = Tokenizer.from_file(os.environ["MOCK_TOKENIZER"])

    def load(self, model):
        return CacheBudget(free_bytes=_BLOCKS * _BLOCK * 4, block_bytes=_BLOCK * 4)

    def allocate(self, plan):
        self._cache = np.zeros((plan.num_blocks, _BLOCK), np.int32)

    def forward(self, batch):
        self._chosen = []
        for at, table in enumerate(batch.block_tables):
            new = slice(*batch.query_start[at : at + 2])
            blocks, offsets = np.divmod(batch.positions[new], _BLOCK)
            self._cache[table[blocks], offsets] = batch.token_ids[new]
            context = self._cache[table].ravel()[: batch.context_lens[at]]
            self._chosen.append(self._next(context.tolist()))

    def sample(self, sampling):
        chosen, future = np.array(self._chosen, np.int32), Future()
        finite = chosen != self._tokenizer.encode(FAULT, add_special_tokens=False).ids[0]
        future.set_result(StepResult(token_ids=chosen, finite=finite))
        return future

    def close(self):
        pass

    def _next(self, context):
        """Its nth turn is the nth text in «these marks». One token is one byte."""
        text = self._tokenizer.decode(context, skip_special_tokens=False)
        prompt = text[: text.rfind("[assistant]") + len("[assistant]")]
        turns, turn = re.findall("«(.*?)»", prompt, re.DOTALL), prompt.count("[assistant]")
        script = "".join(turns[turn - 1 : turn]) + "</s>"
        ids = self._tokenizer.encode(script, add_special_tokens=False).ids
        return ids[min(max(len(context) - len(prompt.encode()), 0), len(ids) - 1)]


class MockPlatform(PlatformInterface):
    accelerator = False

    def probe(self, host):
        return Probe(status=Status.READY, devices=(Device(name="Mock"),), priority=-1)

    def capabilities(self, probe, model, config):
        return Capabilities(dtypes=("float32",), block_size=_BLOCK)

    def create_worker(self, config):
        return MockWorker(config)

    def create_attention(self, config):
        raise NotImplementedError

    def create_compiler(self, config):
        raise NotImplementedError


@hookimpl
def engine_platform():
    return MockPlatform()


def install(folder, patch):
    """The platform `mock`. Gives its model."""
    from support.models import save_tiny_model
    from support.plugins import install_plugin

    model = save_tiny_model(folder / "model", max_position_embeddings=CONTEXT)
    Path(model, "chat_template.jinja").write_text(TEMPLATE)
    install_plugin(folder, "mock", "from support.mock_model import engine_platform")
    patch.syspath_prepend(folder)
    patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[1]}")
    patch.setenv("MOCK_TOKENIZER", f"{model}/tokenizer.json")
    return model


@contextmanager
def mock_app(folder):
    """A client of the routes in this process, which spares a server's start, and the service."""
    import pytest
    from fastapi.testclient import TestClient

    from engine._settings import Settings
    from engine.runtime.start import start_engine
    from engine.server.app import create_app
    from engine.server.metrics import Metrics
    from engine.server.service import Service
    from engine.server.settings import ServerSettings
    from engine.server.state import ServerState

    with pytest.MonkeyPatch.context() as patch:
        model = install(folder, patch)
        settings = Settings(model=model, platform="mock", distributed_executor_backend="uni")
        engine = start_engine(settings)
    metrics = Metrics("mock", engine.replicas, settings)
    service = Service(engine.intake, engine.loop, model, ["mock"], metrics, "hermes", "qwen3")
    app = create_app(ServerSettings(api_key=[KEY]), ServerState(loaded=service))
    with closing(engine.loop):
        yield TestClient(app, headers={"x-api-key": KEY}), service


def main(command):
    import pytest

    from support.in_process import serving
    from support.pooling import save_embedder
    from support.servers import running_server

    flags = (
        "--platform mock --served-model-name mock "
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    )
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        environment = dict(os.environ)
        patch.setenv("ENGINE_CACHE_DIR", f"{folder}/cache")
        with (
            serving(save_embedder(f"{folder}/embedder"), "embedder", KEY) as embedder,
            running_server(install(Path(folder), patch), *flags.split(), key=KEY) as server,
        ):
            urls = {"SERVER_URL": server.url, "EMBEDDER_URL": embedder.url}
            run = subprocess.run(command, env=environment | urls)
            if run.returncode:
                print(server.log.read_text(), file=sys.stderr)
            return run.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
