"""Gives each rank of each replica on this host a device. A plugin never hears of replicas."""

from dataclasses import replace
from itertools import chain

from engine.contract import PlatformInterface, Unsupported, WorkerConfig


def is_visibility_variable(name: str) -> bool:
    return "_VISIBLE_" in name


def parallel_flags(ranks: int, replicas: int) -> str:
    """Those that ask for several devices, for a message."""
    flags = [f"--data-parallel-size {replicas}"] if replicas > 1 else []
    flags += [f"--tensor-parallel-size {ranks}"] if ranks > 1 or replicas == 1 else []
    return " with ".join(flags)


def rank_configs(
    platform: PlatformInterface, config: WorkerConfig, replica: int
) -> list[WorkerConfig]:
    """Replicas take the probe's devices in order, and share them where there are too few."""
    first, devices = replica * config.world_size, config.probe.devices
    if replica and platform.accelerator and not config.simulate:
        probe = replace(config.probe, devices=devices[first : first + config.world_size])
        environments = platform.capabilities(probe, config.model, config).environments
        if environments != config.capabilities.environments:
            # Its variables name the devices, and its worker then sees no others.
            capabilities = replace(config.capabilities, environments=environments)
            config, first = replace(config, probe=probe, capabilities=capabilities), 0
        elif name := next(filter(is_visibility_variable, chain(*environments)), None):
            raise Unsupported(
                f"The platform would give every replica the same devices, through {name}. "
                "Drop --data-parallel-size, or use --distributed-executor-backend ray."
            )
    return [
        replace(config, rank=rank, device_index=(first + rank) % len(devices))
        for rank in range(config.world_size)
    ]
