"""A small plugin that is sound in the static tier and needs no torch, and ways to break it."""

import zipfile

import pytest

INIT = """\
from engine.contract import (
    Capabilities, Config, Device, Host, Option, PlatformInterface, Probe, Status, hookimpl,
)
# top


class AcmePlatform(PlatformInterface):
    options = {"mode": Option(default="fast", help="The mode.", choices=("fast", "exact"))}

    def probe(self, host: Host):
        # probe
        if host.exists("/dev/acme0"):
            return Probe(status=Status.READY, devices=(Device(name="Acme"),))
        return Probe(status=Status.ABSENT, reason="no /dev/acme0", remedy="modprobe acme")

    def capabilities(self, probe, model, config: Config):
        # capabilities
        return Capabilities(dtypes=("float32",), block_size=16)

    def create_worker(self, config):
        from acme.parts import AcmeWorker

        return AcmeWorker(config)

    def create_attention(self, config):
        from acme.parts import AcmeAttention

        return AcmeAttention()

    def create_compiler(self, config):
        from acme.parts import AcmeCompiler

        return AcmeCompiler()


@hookimpl
def engine_platform():
    return AcmePlatform()
"""
PARTS = """\
import importlib
from pathlib import Path

import acme_sdk
from acme_sdk.graphs import Graph

from engine import contract, sdk
from engine.contract import AttentionBackend, Batch, CacheBudget, Compiler, Worker
# top


class AcmeGraph(Graph):
    pass


class AcmeWorker(Worker):
    def __init__(self, config):
        self.config = config

    def load(self, model):
        # load
        self.tuning = (Path(__file__).parent / "tuning.json").read_text()
        return CacheBudget(free_bytes=acme_sdk.free(), block_bytes=1024)

    def allocate(self, plan):
        acme_sdk.allocate(plan.num_blocks)

    def forward(self, batch: Batch):
        acme_sdk.run(batch.token_ids)

    def sample(self, sampling):
        return acme_sdk.sample(sampling)

    def close(self):
        self.tuning = None


class AcmeAttention(AttentionBackend):
    def block_bytes(self, layer):
        return 1024

    def allocate(self, layer, num_blocks):
        return acme_sdk.zeros(num_blocks)

    def plan(self, batch: Batch, bucket):
        return batch.past_lens

    def attend(self, layer, q, k, v, cache, meta):
        from acme.kernels.paged import attend

        return attend(q, k, v, cache, meta)


class AcmeCompiler(Compiler):
    def compile(self, fn, example_inputs, bucket, cache_dir):
        return acme_sdk.compile(fn, backend="acme.compilation.backend.Backend")

    def fingerprint(self):
        return f"acme {acme_sdk.__version__}"
"""
INFO = "engine_acme-1.0.dist-info"
FILES = {
    "acme/__init__.py": INIT,
    "acme/parts.py": PARTS,
    "acme/kernels/__init__.py": "",
    "acme/kernels/paged.py": "import acme_sdk\n\n@acme_sdk.jit\ndef attend(*args): ...\n",
    "acme/compilation/__init__.py": "",
    "acme/compilation/backend.py": "class Backend: ...\n",
    "acme/tuning.json": "{}",
    "acme/conformance.toml": 'system-modules = ["acme_sdk"]\n',
    f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: engine-acme\nVersion: 1.0\n"
    "Requires-Dist: core>=1.0,<2\n",
    f"{INFO}/entry_points.txt": "[engine.plugins.v1]\nacme = acme\n",
}


def edited(edits):
    """Each edit is (file, old, new). With no `old` it appends; with no `new` it deletes files."""
    files = dict(FILES)
    for name, old, new in edits:
        path = next((f for f in (f"{INFO}/{name}", name) if f in files), f"acme/{name}")
        path = name.removeprefix("/") if name.startswith("/") else path
        if new is None:
            kept = {file: text for file, text in files.items() if not file.startswith(path)}
            assert kept != files
            files = kept
        elif old is None:
            files[path] = files.get(path, "") + new + "\n"
        else:
            assert old in files[path]
            files[path] = files[path].replace(old, new, 1)
    return files


@pytest.fixture
def acme_wheel(tmp_path):
    def write(*edits):
        path = tmp_path / "engine_acme-1.0-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in edited(edits).items():
                archive.writestr(name, text)
        return str(path)

    return write


@pytest.fixture
def acme_folder(tmp_path):
    def write(build, *edits):
        folder = tmp_path / "my plugin"
        for name, text in edited(edits).items():
            if not name.startswith(INFO):
                (folder / "src" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "src" / name).write_text(text)
        (folder / "pyproject.toml").write_text(
            '[project]\nname = "engine-acme"\nversion = "1.0"\ndependencies = ["core>=1.0,<2"]\n'
            f'[project.entry-points."engine.plugins.v1"]\nacme = "acme"\n{build}'
        )
        return str(folder)

    return write
