"""Packs a step's chunks into the arrays that a worker takes."""

from itertools import accumulate

import numpy as np

from engine.contract import SCRATCH_BLOCK, Batch
from engine.scheduling.room import Chunk


def pack_batch(chunks: list[Chunk], block_size: int) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    carried: dict[int, int] = {}
    widths = [-(-chunk.end // block_size) for chunk in chunks]
    block_tables = np.full((len(chunks), max(widths)), SCRATCH_BLOCK, np.int32)
    for chunk, table, width in zip(chunks, block_tables, widths, strict=True):
        sequence = chunk.sequence
        token_ids += sequence.tokens[chunk.start : chunk.end]
        token_ids += chunk.drafts
        if sequence.awaited:
            carried[len(token_ids)] = sequence.awaited_row
            token_ids.append(0)
        positions += range(chunk.start, chunk.end)
        logit_rows += range(len(token_ids) - chunk.rows, len(token_ids))
        table[:width] = sequence.blocks[:width]

    carried_rows = None
    if carried:
        carried_rows = np.full(len(token_ids), -1, np.int32)
        carried_rows[list(carried)] = list(carried.values())
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        query_start=np.array([0, *accumulate(c.end - c.start for c in chunks)], np.int32),
        past_lens=np.array([chunk.start for chunk in chunks], np.int32),
        block_tables=block_tables,
        logit_rows=np.array(logit_rows, np.int32),
        carried_rows=carried_rows,
    )
