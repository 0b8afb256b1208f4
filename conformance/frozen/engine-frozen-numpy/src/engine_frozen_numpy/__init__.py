"""The `frozen-numpy` platform."""

from typing import Any

from engine.contract import (
    AttentionBackend,
    Capabilities,
    Compiler,
    Config,
    Device,
    Host,
    ModelSpec,
    PlatformInterface,
    Probe,
    Status,
    Worker,
    WorkerConfig,
    hookimpl,
)

from ._attention import NumpyAttention
from ._worker import NoCompiler, NumpyWorker


class NumpyPlatform(PlatformInterface):
    accelerator = False

    def probe(self, host: Host) -> Probe:
        # Below `cpu`, so that it runs only if asked for.
        return Probe(status=Status.READY, devices=(Device(name="CPU"),), priority=-1)

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        return Capabilities(dtypes=("float32",), block_size=8)

    def create_worker(self, config: WorkerConfig) -> Worker:
        return NumpyWorker(config, self.create_attention(config), self.create_compiler(config))

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        return NumpyAttention(config.capabilities.block_size)

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        return NoCompiler()


@hookimpl
def engine_platform() -> PlatformInterface:
    return NumpyPlatform()
