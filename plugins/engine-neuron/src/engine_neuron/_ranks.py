"""Gives each rank a NeuronCore, through the variables of its process."""

from engine.contract import Config, Probe, Unsupported
from engine_neuron._stacks import uses_lazy_xla, xla_variables

# Every tensor-parallel degree that AWS documents for the runtime. It gives no list for Trn3.
_RANK_COUNTS = {
    "inf2": (1, 2, 4, 8, 12, 24),
    "trn1": (1, 2, 8, 16, 32),
    "trn2": (1, 2, 4, 8, 16, 32, 64),
}


def environments(probe: Probe, config: Config) -> tuple[dict[str, str], ...]:
    shared, ranks = xla_variables(probe, config), config.world_size
    if config.simulate:
        return (shared,) * ranks
    cores = [str(core) for core in _cores(probe, ranks)]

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


def _cores(probe: Probe, ranks: int) -> list[int]:
    cores = [device.index for device in probe.devices[:ranks]]
    if len(cores) < ranks:
        raise Unsupported(
            f"{ranks} ranks need a NeuronCore each, and {len(cores)} can be used here. "
            "Lower --tensor-parallel-size."
        )
    chip = probe.devices[0].architecture
    if (counts := _RANK_COUNTS.get(chip)) and ranks not in counts:
        possible = ", ".join(str(count) for count in counts if count <= len(probe.devices))
        raise Unsupported(
            f"The Neuron runtime does not support {ranks} ranks on {chip}. "
            f"Set --tensor-parallel-size to one of {possible}."
        )
    if cores != list(range(cores[0], cores[0] + ranks)):
        raise Unsupported(
            f"The Neuron runtime takes only consecutive cores, and these are {cores}. "
            f"Give a range, as in NEURON_RT_VISIBLE_CORES=0-{ranks - 1}."
        )
    return cores
