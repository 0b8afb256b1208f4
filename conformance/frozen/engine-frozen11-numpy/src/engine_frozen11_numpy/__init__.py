"""The `frozen11-numpy` platform. Only its factories load an SDK."""

from typing import Any

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Bucket,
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
    Worker,
    WorkerConfig,
    hookimpl,
)

_SWITCH = "FROZEN11_NUMPY_PRETEND"
# The shapes that are compiled: a step is a prefill of one sequence, or a decode of several.
_PREFILL_TOKENS = (16, 128)
_DECODE_SEQUENCES = (1, 8, 64)


class Frozen11NumpyPlatform(PlatformInterface):
    def probe(self, host: Host) -> Probe:
        # A real probe looks for the driver's files, as in host.glob("/dev/frozen11-numpy*").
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
        # Raise `Unsupported` here for whatever your kernels would ignore. These ignore nothing.
        # List features by name: `frozenset(Feature)` would also claim those of later releases.
        features = {
            Feature.OVERLAP,
            Feature.PRIMITIVES,
            Feature.ATTENTION_SINKS,
            Feature.CACHE_GROUPS,
            Feature.ROPE_POSITIONS,
        }
        return Capabilities(
            dtypes=("float32",),
            block_size=16,
            buckets=_buckets(config),
            static_shapes=True,
            mixed_batches=False,
            features=frozenset(features),
        )

    def create_worker(self, config: WorkerConfig) -> Worker:
        from ._ops import Frozen11NumpyOps

        # `ArrayWorker` sizes the KV cache by the host's free memory. For a device with memory of
        # its own, return your subclass of it unless `config.simulate` is set.
        return sdk.ArrayWorker(
            config, Frozen11NumpyOps(), self.create_attention(config), self.create_compiler(config)
        )

    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        from ._attention import Frozen11NumpyAttention

        return Frozen11NumpyAttention(config.capabilities.block_size)

    def create_compiler(self, config: WorkerConfig) -> Compiler:
        from ._compiler import Frozen11NumpyCompiler

        return Frozen11NumpyCompiler()


def _buckets(config: Config) -> tuple[Bucket, ...]:
    """Each has the full context, since attention reads only the tiles that are in use."""
    context, tokens = config.max_model_len, config.max_num_batched_tokens
    shapes = {(1, min(size, tokens, context)) for size in _PREFILL_TOKENS}
    shapes |= {(min(size, tokens, config.max_num_seqs), 1) for size in _DECODE_SEQUENCES}
    # A prompt that asks for its logprobs is scored 16 tokens a step.
    return tuple(
        Bucket(sequences=s, query_len=q, context_len=context, logit_rows=s * min(q, 16))
        for s, q in sorted(shapes)
    )


@hookimpl
def engine_platform() -> PlatformInterface:
    return Frozen11NumpyPlatform()
