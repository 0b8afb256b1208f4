"""The arithmetic of a linear recurrence: `S = exp(log_decay) * S + outer(k, u)`, giving `q @ S`.

In Mamba 2, u is `rate * v`. In the delta rule it is `rate * (v - k @ S)`, with the decayed S.

All is float32 `[..., tokens, size]`, with a size of 1 for `log_decay` and `rate`. Leading axes
broadcast. `state` is `[..., key_size, value_size]`, and is updated in place.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK = 64
# A factor of exp(this) is negligible. Below it lie denormals, which are slow, and sums that
# are too large to subtract from each other precisely.
_MIN_LOG_DECAY = -30.0


def scan_token(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    *,
    delta_rule: bool,
) -> Tensor:
    state.mul_(log_decay.exp())
    u = rate * (v - k @ state if delta_rule else v)
    state.addcmul_(k.transpose(-1, -2), u)
    return q @ state


def scan_chunks(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    *,
    masks: Tensor,
    delta_rule: bool,
) -> Tensor:
    """Chunks of tokens, along a first axis that `state` lacks, by matrix products.

    A token whose `log_decay` and `rate` are 0 leaves the state as it is.
    """
    causal, keys = masks[0], k.transpose(-1, -2)
    summed = log_decay.clamp(min=_MIN_LOG_DECAY).cumsum(-2)
    # The decay from the chunk's start to token t, from token s to t, and from t to the chunk's end.
    state_decay = _decay(summed)
    token_decay = _decay((summed - summed.transpose(-1, -2)) * causal) * causal
    end_decay = _decay(summed[..., -1:, :] - summed)
    u = rate * v
    if delta_rule:
        # Each u depends on those before it: a triangular system, from which the decay factors out.
        inverse = _unit_lower_inverse(rate * (k @ keys), masks) * token_decay
        decayed_keys = rate * state_decay * k
    # Only this loop needs the chunks in order.
    from_state, added = [], []
    for chunk in range(q.shape[0]):
        new = inverse[chunk] @ (u[chunk] - decayed_keys[chunk] @ state) if delta_rule else u[chunk]
        added.append(new)
        from_state.append(q[chunk] @ state)
        state.mul_(state_decay[chunk, ..., -1:, :]).add_(keys[chunk] @ (new * end_decay[chunk]))
    return state_decay * torch.stack(from_state) + ((q @ keys) * token_decay) @ torch.stack(added)


def chunk_masks(size: int) -> NDArray[np.float32]:
    """`[masks, size, size]`: the lower triangle, the diagonal, and then for n = 2, 4, 8 and so on
    the lower left quarter of each n by n block on the diagonal."""
    row, column = np.indices((size, size))
    quarters = [
        (row > column) & ((row ^ column) >> level == 1) for level in range((size - 1).bit_length())
    ]
    return np.array([row >= column, row == column, *quarters], np.float32)


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_MIN_LOG_DECAY).exp()


def _unit_lower_inverse(x: Tensor, masks: Tensor) -> Tensor:
    """Of the matrix with ones on its diagonal and x below it, by doubling the inverted blocks.

    Not every device has a triangular solve, and a power series overflows where keys repeat.
    """
    inverse = masks[1] - x * masks[2]
    for level in range(3, masks.shape[0]):
        inverse = inverse - inverse @ (x * masks[level]) @ inverse
    return inverse
