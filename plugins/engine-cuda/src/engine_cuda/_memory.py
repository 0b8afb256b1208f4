"""A GPU's memory by its name, since none of the driver's files reports it."""

import re
from collections.abc import Sequence

from engine.contract import Device

# Nominal sizes in GiB, which are never below the real ones. Cards with several are left out.
_GIBIBYTES = {
    "Tesla T4": 16,
    "A10": 24,
    "A10G": 24,
    "A30": 24,
    "A40": 48,
    "L4": 24,
    "L20": 48,
    "L40": 48,
    "L40S": 48,
    "H100 PCIe": 80,
    "H100 NVL": 94,
    "H800": 80,
    "H200": 141,
    "H200 NVL": 141,
    "RTX A4000": 16,
    "RTX A5000": 24,
    "RTX A6000": 48,
    "RTX 6000 Ada Generation": 48,
    "GeForce RTX 3090": 24,
}
# As in `A100-SXM4-80GB`. In `GH200 480GB` the size is the host's.
_SIZE_IN_NAME = re.compile(r"(?:Tesla )?[AHV]\d00\b.*\b(\d+)GB\b")


def nominal_bytes(devices: Sequence[Device]) -> int | None:
    """None for a mix of models too: CUDA puts the fastest first, and the probe goes by the bus."""
    name, *others = {device.name.removeprefix("NVIDIA ") for device in devices}
    size = int(match[1]) if (match := _SIZE_IN_NAME.match(name)) else _GIBIBYTES.get(name)
    return size << 30 if size and not others else None
