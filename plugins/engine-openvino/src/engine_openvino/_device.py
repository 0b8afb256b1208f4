"""The OpenVINO device that the user chose, and the precision that it runs at."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from engine import sdk
from engine.contract import EngineError, WorkerConfig
from engine_openvino._capabilities import on_gpu
from engine_openvino._openvino import ov
from engine_openvino._probe import Cpu, cpu_of

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "u8"}
# The activations that share a scale: OpenVINO's default, and so that of OpenVINO GenAI.
_ACTIVATION_GROUP = 32
# The CPUs with kernels for dynamic quantization. AMX takes bfloat16 activations as they are.
_ROUNDING_CPUS = {"f32": (Cpu.VNNI, Cpu.AVX512_BF16, Cpu.AMX), "bf16": (Cpu.AVX512_BF16,)}


class Device:
    """The constructor does not touch the device."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._is_gpu = on_gpu(config)
        self._cache_type = _TYPES[config.kv_cache_dtype or config.dtype]
        self._activation_type = _TYPES[config.dtype]
        if config.dtype == "float16" and not self._is_gpu:
            # Most CPUs have no float16 arithmetic, and its range is too small for some models.
            self._activation_type = "f32"
        self._rounds_activations = (
            config.quantization is not None
            and config.dtype != "float32"
            and not self._is_gpu
            and cpu_of(config.probe) in _ROUNDING_CPUS[self._activation_type]
        )

    @cached_property
    def core(self) -> Any:
        core = ov.Core()
        # Loads the CPU's plugin, without which the paged operators are unknown in a saved graph.
        core.get_versions("CPU")
        return core

    @cached_property
    def name(self) -> str:
        """OpenVINO's own `GPU` is `GPU.0`, which is the integrated one if there is one."""
        if not self._is_gpu:
            return "CPU"
        if not self._gpus:
            raise EngineError(
                "OpenVINO finds no GPU. It needs an Intel GPU, its OpenCL driver and "
                "access to /dev/dri. To run without one, use --platform-option device=CPU."
            )
        if (requested := self._config.options["device"]) == "GPU":
            return max(self._gpus, key=self._is_discrete)
        if requested not in self._gpus:
            raise EngineError(
                f"OpenVINO finds no Intel GPU named {requested}. Give --platform-option device one "
                f"of these: {self._listed(self._gpus)}."
            )
        return requested

    @property
    def description(self) -> str:
        others = [name for name in self._gpus if name != self.name] if self._is_gpu else []
        return self._listed([self.name]) + (f", beside {self._listed(others)}" if others else "")

    @property
    def precision(self) -> str:
        config = self._config
        weights = config.quantization or ("as stored" if config.dtype == "float32" else "16-bit")
        rounding = (
            f"dynamic quantization of activations to int8 in groups of {_ACTIVATION_GROUP}"
            if self._rounds_activations
            else "no dynamic quantization"
        )
        return (
            f"weights {weights}, activations {self._activation_type}, "
            f"KV cache {self._cache_type}, {rounding}"
        )

    @property
    def properties(self) -> dict[str, str]:
        return {
            "PERFORMANCE_HINT": "LATENCY",
            # Pinned threads cannot move aside for the server's, and are no faster.
            "ENABLE_CPU_PINNING": "NO",
            # By default OpenVINO would silently choose all three by the device.
            "INFERENCE_PRECISION_HINT": self._activation_type,
            "KV_CACHE_PRECISION": self._cache_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(_ACTIVATION_GROUP * self._rounds_activations),
        }

    def compile(self, model: Any) -> Any:
        capabilities = self.core.get_property(self.name, "OPTIMIZATION_CAPABILITIES")
        # OpenVINO would silently fall back to float32.
        if self._activation_type == "bf16" and "BF16" not in capabilities:
            raise EngineError(
                "OpenVINO finds no bfloat16 instructions on this CPU. Drop --dtype bfloat16, "
                "or unset ONEDNN_MAX_CPU_ISA if that hides them."
            )
        return self.core.compile_model(model, self.name, self.properties)

    def empty(self, element_type: Any, shape: list[int]) -> Any:
        """Left unwritten, so that the host commits a page only once it is used."""
        if not self._is_gpu:
            return ov.Tensor(element_type, shape)
        if (size := math.prod(shape) * element_type.size) > self._largest_tensor_bytes:
            raise EngineError(
                f"A layer's keys would take {size} bytes, and this GPU allocates at most "
                f"{self._largest_tensor_bytes} in one piece. Lower --kv-cache-memory-bytes."
            )
        context = self.core.get_default_context(self.name)
        return context.create_tensor(element_type, ov.Shape(shape), {})

    def cache_bytes(
        self,
        block_bytes: int,
        group_block_bytes: Sequence[int] = (),
        slot_bytes: int = 0,
        lora_bytes: int = 0,
    ) -> int:
        """The memory left for the KV cache, once the weights are loaded.

        The LoRA slots are zero pages until adapters are loaded, so the system counts them as free.
        """
        on_host = sdk.host_cache_bytes(
            self._config,
            block_bytes,
            mapped_bytes=lora_bytes,
            group_block_bytes=group_block_bytes,
            slot_bytes=slot_bytes,
        )
        if not self._is_gpu:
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

    @cached_property
    def _gpus(self) -> list[str]:
        """Listing the devices loads each one's driver, so a start on the CPU skips it."""
        # A lone GPU has no number in the list, which has other vendors' OpenCL devices too.
        names = ["GPU.0" if name == "GPU" else name for name in self.core.available_devices]
        return [
            name
            for name in names
            if name.startswith("GPU")
            and "vendor=0x8086" in self.core.get_property(name, "DEVICE_ARCHITECTURE")
        ]

    def _is_discrete(self, name: str) -> bool:
        kind = self.core.get_property(name, "DEVICE_TYPE")
        return bool(kind == ov.properties.device.Type.DISCRETE)

    def _listed(self, names: Sequence[str]) -> str:
        return ", ".join(
            f"{name} ({self.core.get_property(name, 'FULL_DEVICE_NAME').strip()})" for name in names
        )
