"""Gives each rank of each replica on this host a device. A plugin never hears of replicas."""

from dataclasses import replace

from engine.contract import Host, PlatformInterface, Unsupported, WorkerConfig


def visibility_variables(platform: PlatformInterface, config: WorkerConfig, host: Host) -> set[str]:
    """Those in `Capabilities.environments` that choose a rank's devices.

    The platform shows which: it fills them in from the devices' numbers, or its probe obeys them.
    """
    environments, devices = config.capabilities.environments, config.probe.devices
    if config.simulate or not platform.accelerator or not any(environments):
        return set()
    renumbered = tuple(replace(device, index=device.index + len(devices)) for device in devices)
    probe = replace(config.probe, devices=renumbered)
    others = platform.capabilities(probe, config.model, config).environments[-1]

    def changes_probe(name: str, value: str) -> bool:
        found = platform.probe(replace(host, environ={**host.environ, name: value})).devices
        return [device.index for device in found] != [device.index for device in devices]

    return {
        name
        for name, value in environments[-1].items()
        if others.get(name) != value or changes_probe(name, value)
    }


def check_separate_devices(platform: PlatformInterface, config: WorkerConfig, host: Host) -> None:
    """For several replicas on this host."""
    second = rank_configs(platform, config, 1)[0]
    same_variables = second.capabilities.environments == config.capabilities.environments
    if same_variables and (names := visibility_variables(platform, config, host)):
        raise Unsupported(
            f"The platform would give every replica the same devices, through {min(names)}. "
            "Drop --data-parallel-size, or use --distributed-executor-backend ray."
        )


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
    return [
        replace(config, rank=rank, device_index=(first + rank) % len(devices))
        for rank in range(config.world_size)
    ]
