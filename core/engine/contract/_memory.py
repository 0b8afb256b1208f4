"""What a model will take on one device, worked out before any download. Since 1.1."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from engine.contract._config import WorkerConfig


@dataclass(frozen=True, kw_only=True)
class WeightSize:
    """A `Weight` that one rank will be handed, as far as the model's configuration tells."""

    shape: tuple[int, ...]
    is_matrix: bool
    """A matrix or a stack of them, such as experts. The others are norms, biases and tables."""
    role: str | None = None
    """As `Weight.role`."""
    packed_bits: float | None = None
    """If `Weight.packed` will be set: the stored bits for each value, with their scales."""


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """One rank's memory. Each docstring says what core counts by default.

    Core uses it to advise on settings and to refuse a model that cannot fit. The cache
    itself is still sized from `CacheBudget`.
    """

    device_bytes: int | None
    """All of the device's memory: the smallest `Device.memory_bytes`, or None if one is unknown."""
    on_host: bool
    """Whether that is the host's memory: true in a simulation, and on a platform that is no
    accelerator. If so, the cache is sized as by `engine.sdk.host_cache_bytes`. If not, it gets what
    weights and steps leave of `Config.memory_utilization` of the device."""
    weights: tuple[WeightSize, ...]
    """For a platform to count `weight_bytes` from."""
    weight_bytes: int
    """Packed weights as they are stored, other matrices in the bits of `Config.quantization` if
    that is set, and the rest in `dtype`."""
    working_bytes: int
    """All but weights and cache: the activations and logits of the largest step, in `dtype`.
    A platform adds its graphs and its runtime."""
    block_bytes: tuple[int, ...]
    """`AttentionBackend.block_bytes` for each of `ModelSpec.layers`: keys, and values unless the
    layer is latent, in `kv_cache_dtype` or else `dtype`."""
    slot_bytes: int
    """As in `CacheBudget`: a convolution's state in `dtype`, and the others in float32."""
    cache_share: float = 1.0
    """The worker keeps the cache within this fraction of `device_bytes` times
    `Config.memory_utilization`, unless one request of full length needs more. Core neither chooses
    nor advises a context that long."""
    caveat: str = ""
    """A sentence for `engine doctor MODEL` to show, if these figures rest on a guess."""
    shared_weights: bool = False
    """Replicas on one host map the same file of weights, which then counts once for all."""


@runtime_checkable
class SupportsMemoryEstimate(Protocol):
    """A platform that corrects core's estimate of its memory, and so vouches for it.

    Only on such a platform does core refuse a model before loading it, and then by `weight_bytes`
    and the cache alone. So those must not be too high, nor `device_bytes` too low.
    """

    def refine_memory_estimate(self, config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
        """`plain` is core's default estimate: return it with the fields that differ replaced.

        It is pure and quick, as `capabilities` is, and loads neither torch nor an SDK. `config` is
        the first rank's.
        """
