"""The OpenVINO device that the user chose, and the precision that it runs at."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from engine import sdk
from engine.contract import EngineError, WorkerConfig
from engine_openvino._openvino import ov

_TYPES = {"float32": "f32", "float16": "f16", "int8": "u8"}


class Device:
    """The constructor does not touch the device."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self.name = config.options["device"]
        self.cache_type = _TYPES[config.kv_cache_dtype or config.dtype]
        # Most CPUs have no float16 arithmetic, and its range is too small for some models.
        self.activation_type = "f32" if self.name == "CPU" else _TYPES[config.dtype]

    @cached_property
    def core(self) -> Any:
        core = ov.Core()
        # Loads the CPU's plugin, without which the paged operators are unknown in a saved graph.
        core.get_versions("CPU")
        # Listing the devices loads each one's driver, which the CPU can do without.
        if self.name == "GPU" and not any(n.startswith("GPU") for n in core.available_devices):
            raise EngineError(
                "OpenVINO finds no GPU. It needs an Intel GPU, its OpenCL driver and "
                "access to /dev/dri. To run without one, use --platform-option device=CPU."
            )
        return core

    @property
    def full_name(self) -> str:
        return str(self.core.get_property(self.name, "FULL_DEVICE_NAME")).strip()

    @property
    def properties(self) -> dict[str, str]:
        return {
            "PERFORMANCE_HINT": "LATENCY",
            # Pinned threads cannot make way for the server's, and are no faster.
            "ENABLE_CPU_PINNING": "NO",
            # Left alone, OpenVINO would quantize the cache and the activations.
            "INFERENCE_PRECISION_HINT": self.activation_type,
            "KV_CACHE_PRECISION": self.cache_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        }

    def empty(self, element_type: Any, shape: list[int]) -> Any:
        """Left unwritten, so that the host commits a page only once it is used."""
        if self.name == "CPU":
            return ov.Tensor(element_type, shape)
        if (size := math.prod(shape) * element_type.size) > self._largest_tensor_bytes:
            raise EngineError(
                f"A layer's keys would take {size} bytes, and this GPU allocates at most "
                f"{self._largest_tensor_bytes} in one piece. Lower --kv-cache-memory-bytes."
            )
        context = self.core.get_default_context(self.name)
        return context.create_tensor(element_type, ov.Shape(shape), {})

    def cache_bytes(
        self, block_bytes: int, group_block_bytes: Sequence[int] = (), slot_bytes: int = 0
    ) -> int:
        """The memory left for the KV cache, once the weights are loaded."""
        on_host = sdk.host_cache_bytes(
            self._config, block_bytes, group_block_bytes=group_block_bytes, slot_bytes=slot_bytes
        )
        if self.name == "CPU":
            return on_host
        # An integrated GPU draws on the host's memory, so that limit holds as well.
        total = self.core.get_property(self.name, "GPU_DEVICE_TOTAL_MEM_SIZE")
        used = sum(self.core.get_property(self.name, "GPU_MEMORY_STATISTICS").values())
        on_device = int(total * self._config.memory_utilization - used)
        # A layer's keys are one tensor and its values another, and the widest must fit too.
        widths = [layer.kv_heads * layer.head_size for layer in self._config.model.layers]
        widest_block_bytes = block_bytes * max(widths) // (2 * sum(widths))
        allocatable = self._largest_tensor_bytes // widest_block_bytes * block_bytes
        return max(0, min(on_host, on_device, allocatable))

    @property
    def _largest_tensor_bytes(self) -> int:
        return int(self.core.get_property(self.name, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE"))
