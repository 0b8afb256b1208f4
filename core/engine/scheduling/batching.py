"""Packs a step's chunks into the arrays that a worker takes."""

import numpy as np
from numpy.typing import NDArray

from engine.contract import SCRATCH_BLOCK, Batch
from engine.scheduling.budget import Chunk
from engine.scheduling.sequence import Sequence

assert SCRATCH_BLOCK == 0, "block tables begin as zeros"


def pack_batch(chunks: list[Chunk], block_size: int) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    carried_rows: list[int] = []
    query_start, past_lens, widths, carries = [0], [], [], False
    for sequence, start, end, rows, _, _, drafts in chunks:
        if sequence.pending_tokens:  # Its one token is not sampled yet: the worker fills it in.
            token_ids.append(0)
            carried_rows.append(sequence.pending_row)
            carries = True
        else:
            token_ids += sequence.tokens(start, end)
            token_ids += drafts
            carried_rows += [-1] * (end - start)
        count = len(token_ids)
        if end - start == 1:
            positions.append(start)
            logit_rows.append(count - 1)
        else:
            positions += range(start, end)
            logit_rows += range(count - rows, count)
        query_start.append(count)
        past_lens.append(start)
        widths.append(-(-end // block_size))
    sequences = [chunk.sequence for chunk in chunks]
    tables = [_block_tables(sequences, group, widths) for group in range(len(sequences[0].tables))]
    rope_positions = read_slots = write_slots = None
    if any(offsets := [sequence.rope_offset for sequence in sequences]):
        rope_positions = (np.repeat(offsets, np.diff(query_start)) + positions).astype(np.int32)
    if sequences[0].write_slot:
        read_slots = np.array([sequence.read_slot for sequence in sequences], np.int32)
        write_slots = np.array([sequence.write_slot for sequence in sequences], np.int32)
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        query_start=np.array(query_start, np.int32),
        past_lens=np.array(past_lens, np.int32),
        block_tables=tables[0],
        logit_rows=np.array(logit_rows, np.int32),
        carried_rows=np.array(carried_rows, np.int32) if carries else None,
        group_tables=tuple(tables[1:]),
        rope_positions=rope_positions,
        read_slots=read_slots,
        write_slots=write_slots,
    )


def _block_tables(sequences: list[Sequence], group: int, widths: list[int]) -> NDArray[np.int32]:
    """One copy of memory for each sequence, and no Python work for each block."""
    stride = max(widths)
    tables = np.zeros((len(sequences), stride), np.int32)
    flat, start = tables.ravel().data, 0
    for sequence, width in zip(sequences, widths, strict=True):
        flat[start : start + width] = sequence.tables[group][:width]
        start += stride
    return tables
