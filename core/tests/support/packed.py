"""The packed form of a weight, read as the contract's docstrings describe it."""

import numpy as np
import torch

from engine.contract import PackedSupport

CODES = ("uint4", "uint5", "uint6", "uint8", "e2m1", "e4m3")
EVERY_FORMAT = (PackedSupport(codes=CODES, offsets=True, permuted=True),)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def from_packed(weight):
    """Reads each run in two parts, as a plugin would read a large one."""
    parts = [
        _numbers(run.format, run.read(start, stop))
        for run in weight.packed
        for start, stop in ((0, run.rows // 3), (run.rows // 3, run.rows))
        if start < stop
    ]
    return torch.from_numpy(np.concatenate(parts).reshape(weight.shape))


def _numbers(format, values):
    rows, width = values.codes.shape
    assert values.format == format and values.codes.dtype == np.uint8
    assert values.scales.shape == (rows, width / format.group_size)
    assert values.scales.dtype == np.float32
    assert (values.zero_points is not None) == (format.shift == "zero_points")
    assert (values.offsets is not None) == (format.shift == "offsets")
    assert (values.input_order is not None) == format.permuted
    if format.super_group_size:
        assert values.super_scales.shape == (rows, width / format.super_group_size)
        assert format.super_group_size % format.group_size == 0

    def spread(array):
        return array.repeat(format.group_size, axis=1)

    if format.codes == "e2m1":
        numbers = _E2M1[values.codes]
    elif format.codes == "e4m3":
        numbers = torch.tensor(values.codes).view(torch.float8_e4m3fn).float().numpy()
    else:
        numbers = values.codes.astype(np.float32)
        if format.shift == "symmetric":
            numbers -= 2 ** (int(format.codes[4:]) - 1)
        elif format.shift == "zero_points":
            assert values.zero_points.dtype == np.uint8
            numbers -= spread(values.zero_points)
    numbers = numbers * spread(values.group_scales())
    if format.shift == "offsets":
        numbers += spread(values.group_offsets())
    if format.permuted:
        numbers[:, values.input_order] = numbers.copy()
    return numbers
