"""Which of the SDK's two stacks runs, and the variables that it needs."""

import os
import sysconfig
from collections.abc import Mapping

from engine.contract import Config, Probe

LITE = "libtorch-neuronx-lite"
TOO_OLD_FOR_LITE = ("inf2", "trn1")


def uses_lazy_xla(probe: Probe, config: Config) -> bool:
    """Otherwise `torch.compile` makes the graphs."""
    if config.simulate:
        # torch-xla loads only beside its own release of torch, and its CPU device has no
        # collectives between processes.
        torch, xla = (
            probe.versions.get(name, "").split(".")[:2] for name in ("torch", "torch-xla")
        )
        return "torch-xla" in probe.versions and torch == xla and config.world_size == 1
    return LITE not in probe.versions or any(
        device.architecture in TOO_OLD_FOR_LITE for device in probe.devices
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
