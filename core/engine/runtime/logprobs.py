"""Logprobs as they are kept until someone reads them: 8 bytes each, against 250 as objects."""

import struct
from array import array
from typing import NewType

import numpy as np

from engine._outputs import Logprob, Logprobs
from engine.contract import StepResult
from engine.text.tokenizer import Tokenizer

Packed = NewType("Packed", bytes)
"""One position: the chosen token's id, logprob and rank; the top ids; their logprobs."""

_CHOSEN = struct.Struct("ifi")
# JSON has no infinity.
_MIN_LOGPROB = -9999.0


def pack(result: StepResult, row: int, top: int) -> Packed:
    assert result.logprobs is not None and result.ranks is not None
    assert result.top_ids is not None and result.top_logprobs is not None
    return Packed(
        _CHOSEN.pack(result.token_ids[row], result.logprobs[row], result.ranks[row])
        + np.asarray(result.top_ids[row, :top], np.int32).tobytes()
        + np.asarray(result.top_logprobs[row, :top], np.float32).tobytes()
    )


def chosen_logprob(packed: Packed) -> float:
    logprob: float = _CHOSEN.unpack_from(packed)[1]
    return max(_MIN_LOGPROB, logprob)


def unpack(packed: Packed, tokenizer: Tokenizer | None) -> Logprobs:
    middle = (len(packed) + _CHOSEN.size) // 2
    ids, values = array("i", packed[_CHOSEN.size : middle]), array("f", packed[middle:])
    top = zip(ids, values, range(1, len(ids) + 1), strict=True)
    logprobs: Logprobs = {}
    for token_id, value, rank in [_CHOSEN.unpack_from(packed), *top]:
        text = tokenizer.token_text(token_id) if tokenizer else None
        logprobs[token_id] = Logprob(max(_MIN_LOGPROB, value), rank, text)
    return logprobs
