"""The `frozen11` platform. Only its factories load torch or an SDK."""

from typing import Any

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Capabilities,
    Compiler,
    Config,
    Device,
    Feature,
    Host,
    ModelSpec,
    PlatformInterface,
    Probe,
    Status,
    Unsupported,
    Worker,
    WorkerConfig,
    hookimpl,
)

_SWITCH = "FROZEN11_PRETEND"


class Frozen11Platform(PlatformInterface):
    def probe(self, host: Host) -> Probe:
        # A real probe looks for the driver's files, as in host.glob("/dev/frozen11*").
        if host.environ.get(_SWITCH) != "1":
            return Probe(
                status=Status.ABSENT,
                reason=f"the pretend device is off, since {_SWITCH} is not 1",
                remedy=f"export {_SWITCH}=1",
            )
        # A priority below `cpu`'s, so that it runs only if asked for. Real accelerators have 100.
        device = Device(name="pretend device, on the host's CPU")
        return Probe(status=Status.READY, devices=(device,), priority=-1)

    def probe_simulation(self, host: Host) -> Probe:
        return Probe(status=Status.READY, devices=(Device(name="simulated device"),))

    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        # Refuse whatever the kernels would otherwise ignore.
        if any(layer.softcap is not None for layer in model.layers):
            raise Unsupported(
                f"The frozen11 platform cannot cap attention scores, as {model.architecture} does. "
                "Use --platform cpu."
            )
        # List features by name: `frozenset(Feature)` would also claim those of later releases.
        features = {
            Feature.OVERLAP,
            Feature.EXPERTS,
            Feature.TORCH_MODULES,
            Feature.ROPE_POSITIONS,
        }
        return Capabilities(
            dtypes=("float32", "bfloat16"),
            block_size=16,
            features=frozenset(features),
        )

    def create_worker(self, config: WorkerConfig) -> Worker:
        return sdk.TorchWorker(
            _device(config), self.create_attention(config), self.create_compiler(config)
        )

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from ._attention import Frozen11Attention

        return Frozen11Attention(_device(config))

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        return sdk.EagerCompiler()


def _device(config: WorkerConfig) -> "sdk.TorchDevice":
    # `TorchDevice` is the host's CPU. Keep it for `config.simulate`, and otherwise return your
    # subclass of it.
    return sdk.TorchDevice(config)


@hookimpl
def engine_platform() -> PlatformInterface:
    return Frozen11Platform()
