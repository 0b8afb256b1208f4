"""The flags of neuronx-cc."""

import shlex
from collections.abc import Mapping

from engine.contract import Config, EngineError, Probe
from engine_neuron._stacks import uses_lazy_xla

VARIABLE = "NEURON_CC_FLAGS"

# What vllm-neuron passes, less its internal options for NKI kernels. At the compiler's default of
# -O2, a large model compiles for much longer.
_LITE = ("-O1", "--auto-cast=none")
# What neuronx-distributed passes. Before Trn2, a transposed infinity can turn into NaN.
_XLA = (*_LITE, "--model-type=transformer", "--enable-saturate-infinity")
_LONG_NAMES = {"-O": "--optlevel", "-lnc": "--logical-nc-config", "--lnc": "--logical-nc-config"}


def compiler_flags(probe: Probe, config: Config, environ: Mapping[str, str]) -> list[str]:
    """Those of the stack's defaults that the user's variable does not set, and then the user's."""
    try:
        given = shlex.split(environ.get(VARIABLE, ""))
    except ValueError as error:
        raise EngineError(
            f"{VARIABLE} cannot be read: {error}. Quote it as a shell would."
        ) from None
    defaults = [*(_XLA if uses_lazy_xla(probe, config) else _LITE)]
    pairs_cores = any(device.architecture in ("trn2", "trn3") for device in probe.devices)
    if pairs_cores and environ.get("NEURON_LOGICAL_NC_CONFIG", "").strip() == "1":
        # The compiler would assume pairs, and the runtime then refuse to load the graph.
        defaults.append("--logical-nc-config=1")
    taken = set(map(_name, given))
    return [flag for flag in defaults if _name(flag) not in taken] + given


def _name(flag: str) -> str:
    name = "-O" if flag.startswith("-O") else flag.partition("=")[0]
    return _LONG_NAMES.get(name, name)
