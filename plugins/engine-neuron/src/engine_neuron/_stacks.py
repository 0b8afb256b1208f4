"""Which of the SDK's two stacks runs, and the variables that each rank's process needs for it."""

import os
import sysconfig
from collections.abc import Mapping

from engine.contract import Config, Probe, Unsupported

_LITE = "libtorch-neuronx-lite"
_TOO_OLD_FOR_LITE = ("inf2", "trn1")


def uses_lazy_xla(probe: Probe, config: Config) -> bool:
    """Otherwise `torch.compile` makes the graphs."""
    if config.simulate:
        # torch-xla loads only beside its own release of torch, and its CPU device has no
        # collectives between processes.
        torch, xla = (
            probe.versions.get(name, "").split(".")[:2] for name in ("torch", "torch-xla")
        )
        return "torch-xla" in probe.versions and torch == xla and config.world_size == 1
    return _LITE not in probe.versions or any(
        device.architecture in _TOO_OLD_FOR_LITE for device in probe.devices
    )


def xla_variables(probe: Probe, config: Config) -> dict[str, str]:
    """Both stacks import torch-xla, which without these asks a cloud's metadata address."""
    variables = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    if uses_lazy_xla(probe, config):
        # torch-neuronx's default. It changes how views are traced, so simulation takes it too.
        variables["XLA_DISABLE_FUNCTIONALIZATION"] = "1"
        if not config.simulate:
            variables["PJRT_DEVICE"] = "NEURON"
    return variables


def search_path(environ: Mapping[str, str]) -> str:
    """The SDK runs its programs by name, which fails in an environment that is not activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), environ.get("PATH", os.defpath)])


def environments(probe: Probe, config: Config) -> tuple[dict[str, str], ...]:
    shared, ranks = xla_variables(probe, config), config.world_size
    if config.simulate:
        return (shared,) * ranks
    cores = [str(device.index) for device in probe.devices[:ranks]]
    if len(cores) < ranks:
        raise Unsupported(
            f"{ranks} ranks need a NeuronCore each, and {len(cores)} can be used here. "
            "Lower --tensor-parallel-size."
        )

    def place(rank: int) -> dict[str, str]:
        if not uses_lazy_xla(probe, config):
            return {"NEURON_VISIBLE_DEVICES": ",".join(cores)}
        # What torch-xla's own launcher gives the processes that it starts.
        return {
            "NEURON_PJRT_PROCESSES_NUM_DEVICES": ",".join("1" * ranks),
            "NEURON_PJRT_PROCESS_INDEX": str(rank),
            "PJRT_LOCAL_PROCESS_COUNT": str(ranks),
            "PJRT_LOCAL_PROCESS_RANK": str(rank),
        }

    return tuple(
        shared | place(rank) | {"NEURON_RT_VISIBLE_CORES": core} for rank, core in enumerate(cores)
    )
