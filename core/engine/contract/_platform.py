"""The object that a plugin registers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Protocol, runtime_checkable

import pluggy

from engine.contract._capabilities import Capabilities
from engine.contract._config import Config, WorkerConfig
from engine.contract._host import Host
from engine.contract._model import ModelSpec
from engine.contract._probe import Probe
from engine.contract._worker import AttentionBackend, Compiler, Worker

hookimpl = pluggy.HookimplMarker("engine")
"""Marks `def engine_platform() -> PlatformInterface` in the module that an entry point of the
group `engine.plugins.v1` names. The entry point's name is the platform's."""


@dataclass(frozen=True, kw_only=True)
class Option:
    """A setting that users give as `--platform-option KEY=VALUE`."""

    default: str
    help: str
    choices: tuple[str, ...] = ()
    """If empty, any text is passed on, and `capabilities` checks it."""


class PlatformInterface(ABC):
    """Describes one kind of hardware, and makes its worker.

    Importing a platform, `probe` and `capabilities` load neither torch nor a vendor SDK, and
    change nothing in the process. The factories may import both, but touch no device.
    """

    accelerator: ClassVar[bool] = True
    """False for a platform that runs on the host's own processor."""
    options: ClassVar[Mapping[str, Option]] = MappingProxyType({})

    @abstractmethod
    def probe(self, host: Host) -> Probe:
        """Find the devices by reading `host` alone. Report trouble in the result; do not raise."""

    @abstractmethod
    def capabilities(self, probe: Probe, model: ModelSpec, config: Config) -> Capabilities:
        """How this model would run here. Pure. Raises `Unsupported` if it cannot."""

    @abstractmethod
    def create_worker(self, config: WorkerConfig) -> Worker:
        """A worker composed of the results of `create_attention` and `create_compiler`."""

    @abstractmethod
    def create_attention(self, config: WorkerConfig) -> AttentionBackend[Any, Any, Any]:
        """The attention backend for this configuration."""

    @abstractmethod
    def create_compiler(self, config: WorkerConfig) -> Compiler:
        """The compiler for this configuration."""


@runtime_checkable
class SupportsSimulation(Protocol):
    """A platform that can run its real code without its device, when `Config.simulate` is set."""

    def probe_simulation(self, host: Host) -> Probe:
        """Stands in for `probe`: the simulated devices, or what to install to get them."""
