"""The whole boundary between core and a hardware plugin.

A plugin implements `PlatformInterface` and `Worker`, which exchange plain data with core. A worker
is composed of an `AttentionBackend` and a `Compiler`; `engine.sdk.TorchWorker` does that for any
torch device. Importing this package loads neither torch nor a vendor SDK.
"""

from engine.contract._capabilities import Bucket, Capabilities, DType, Feature
from engine.contract._config import Config, WorkerConfig
from engine.contract._errors import EngineError, Unsupported
from engine.contract._host import Host
from engine.contract._lora import LoraMatrices, LoraOps, LoraSpec, SupportsLora
from engine.contract._memory import MemoryEstimate, SupportsMemoryEstimate, WeightSize
from engine.contract._model import (
    Attend,
    AttendWithSinks,
    Forward,
    LayerSpec,
    ModelInputs,
    ModelOutputs,
    ModelSource,
    ModelSpec,
    ModelStep,
)
from engine.contract._ops import Activation, ExpertOps, Ops, ParallelOps, Weight
from engine.contract._packed import CodeType, PackedFormat, PackedRows, PackedSupport, PackedValues
from engine.contract._platform import Option, PlatformInterface, SupportsSimulation, hookimpl
from engine.contract._primitives import Binary, LatentOps, PrimitiveOps, RoutedExpertOps, Unary
from engine.contract._probe import Device, Probe, Status
from engine.contract._recurrence import ConvSpec, Recur, RecurrenceSpec
from engine.contract._step import SCRATCH_BLOCK, Adjustment, Batch, Sampling, StepResult
from engine.contract._worker import (
    AttentionBackend,
    CacheBudget,
    CachePlan,
    Compiler,
    SupportsPooling,
    SupportsSinks,
    Worker,
)

__all__ = [
    "SCRATCH_BLOCK",
    "Activation",
    "Adjustment",
    "Attend",
    "AttendWithSinks",
    "AttentionBackend",
    "Batch",
    "Binary",
    "Bucket",
    "CacheBudget",
    "CachePlan",
    "Capabilities",
    "CodeType",
    "Compiler",
    "Config",
    "ConvSpec",
    "DType",
    "Device",
    "EngineError",
    "ExpertOps",
    "Feature",
    "Forward",
    "Host",
    "LatentOps",
    "LayerSpec",
    "LoraMatrices",
    "LoraOps",
    "LoraSpec",
    "MemoryEstimate",
    "ModelInputs",
    "ModelOutputs",
    "ModelSource",
    "ModelSpec",
    "ModelStep",
    "Ops",
    "Option",
    "PackedFormat",
    "PackedRows",
    "PackedSupport",
    "PackedValues",
    "ParallelOps",
    "PlatformInterface",
    "PrimitiveOps",
    "Probe",
    "Recur",
    "RecurrenceSpec",
    "RoutedExpertOps",
    "Sampling",
    "Status",
    "StepResult",
    "SupportsLora",
    "SupportsMemoryEstimate",
    "SupportsPooling",
    "SupportsSimulation",
    "SupportsSinks",
    "Unary",
    "Unsupported",
    "Weight",
    "WeightSize",
    "Worker",
    "WorkerConfig",
    "hookimpl",
]
