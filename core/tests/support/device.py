"""A stand-in for the device, which holds what each block and slot of the cache was given."""

import zlib
from collections import Counter

import numpy as np

from engine.contract import SCRATCH_BLOCK, Feature, StepResult

VOCAB = 6


def next_token(history, is_long=False):
    """Mostly a cycle, so that guesses are often right, and otherwise anything."""
    noise = zlib.crc32(bytes(history), is_long)
    return (history[-1] + 1 if noise % 101 < 75 else noise) % VOCAB


def mask_after(output):
    """Stands for a grammar's mask: any token changes it."""
    return np.array([zlib.crc32(bytes(output)) >> 1], np.int32)


def rope_positions(prompt, start, end):
    images = prompt.images
    if images is None or images.rope_positions is None:
        return np.arange(start, end)
    later = np.arange(len(prompt.tokens), end) + images.rope_delta
    return np.concatenate([images.rope_positions, later])[start:end]


class Device:
    """A key or a state holds the whole history behind it, as a real one does: no misread hides."""

    is_encoder = False

    def __init__(self, limits, capabilities, plan, windows, context):
        self.limits, self.capabilities, self.context = limits, capabilities, context
        self.plan, self.windows = plan, windows
        self.cache, self.chosen, self.unsampled = {}, None, None
        self.adapters = {}
        """By slot."""

    def run(self, step):
        """None if the step's sampling comes late."""
        self.forward(step)
        return step.sampling and self.sample(step.sampling)

    def forward(self, step):
        assert self.unsampled is None, "forward and sample come in turns"
        batch = step.batch
        self.check_limits(batch)
        tokens = batch.token_ids.tolist()
        if batch.carried_rows is not None:
            assert Feature.OVERLAP in self.capabilities.features
            carried = zip(tokens, batch.carried_rows, strict=True)
            tokens = [token if row < 0 else self.chosen[row] for token, row in carried]
        rope = batch.positions if batch.rope_positions is None else batch.rope_positions
        seen, owners, writes = [], [], {}
        for s, chunk in enumerate(step.chunks):
            rows, past = range(*batch.query_start[s : s + 2]), int(batch.past_lens[s])
            history = (*chunk.sequence.tokens(0, past), *(tokens[t] for t in rows))
            assert batch.positions[rows].tolist() == list(range(past, len(history)))
            prompt = chunk.sequence.prompt
            (offset,) = set((rope[rows] - rope_positions(prompt, past, len(history))).tolist())
            inputs = self.inputs(batch, s, prompt, history)
            for group in range(len(self.windows)):
                writes |= self.attend(batch, s, group, inputs, offset)
            if self.plan.num_slots:
                writes |= self.recur(batch, s, inputs, offset)
            seen += [(history[: end + 1], offset > 0) for end in range(past, len(history))]
            owners += [chunk] * len(rows)
        self.cache |= writes
        self.unsampled = [(owners[t], *seen[t]) for t in batch.logit_rows]

    def inputs(self, batch, s, prompt, history):
        """The history, with the adapter and the images that its keys depend on."""
        slot = 0 if batch.lora_slots is None else batch.lora_slots[s]
        assert (self.adapters[slot] if slot else None) == prompt.adapter, "another adapter"
        if prompt.images is batch.attention_ends is batch.embedding_rows is None:
            return (prompt.adapter, history[0]), *history[1:]
        first, past, inputs, wanted = batch.query_start[s], batch.past_lens[s], list(history), {}
        ends = list(range(past + 1, len(history) + 1))
        for image in prompt.images.images if prompt.images else ():
            for row, position in enumerate(image.positions.tolist()):
                if position < len(history):
                    inputs[position] = image.digest, row
                if past <= position < len(history):
                    wanted[first + position - past] = [image.digest[0], row]
            for span in image.bidirectional_spans:
                assert not {past, len(history)} & set(span[1:]), "a span is cut"
                if past <= span.start < len(history):
                    ends[span.start - past : span.stop - past] = [span.stop] * len(span)
        own = range(first, batch.query_start[s + 1])
        if not self.is_encoder:
            given = batch.positions + 1 if batch.attention_ends is None else batch.attention_ends
            assert given[own].tolist() == ends
        if wanted or batch.embedding_rows is not None:
            assert (np.diff(batch.embedding_rows) > 0).all()
            pairs = zip(batch.embedding_rows.tolist(), batch.input_embeddings.tolist(), strict=True)
            assert {row: values for row, values in pairs if row in own} == wanted
        return ((prompt.adapter, inputs[0]), *inputs[1:])

    def sample(self, sampling):
        rows, self.unsampled, self.chosen = self.unsampled, None, []
        changes = {change.row: change for change in sampling.adjustments}
        for row, (chunk, history, is_long) in enumerate(rows):
            forced, sequence = int(sampling.forced_ids[row]), chunk.sequence
            self.chosen.append(next_token(history, is_long) if forced < 0 else forced)
            if forced < 0 and chunk.samples and not sequence.finish_reason:
                self.check_adjustment(
                    changes.get(row), sequence.params, history[sequence.prompt_len :]
                )
        return StepResult(token_ids=np.array(self.chosen, np.int32))

    def check_adjustment(self, change, params, output):
        if params.frequency_penalty:
            biases = dict(zip(change.bias_ids, -change.bias, strict=True))
            assert biases == Counter(output), "a penalty lacks a token"
        if params.bad_words:
            assert change.allowed == mask_after(output), "a mask is stale"

    def first_read(self, group, past):
        return max(0, past + 1 - (self.windows[group] or self.context))

    def attend(self, batch, s, group, history, offset):
        tables, size = batch.for_group(group).block_tables, self.capabilities.block_size
        table, past, writes = tables[s].tolist(), batch.past_lens[s], {}
        for position in range(self.first_read(group, past), len(history)):
            block = table[position // size]
            assert SCRATCH_BLOCK < block < (self.plan.num_blocks, *self.plan.group_blocks)[group]
            place, key = (group, block, position % size), (history[: position + 1], offset)
            if position < past:
                assert self.cache[place] == key, "a block holds another sequence's token"
            else:
                assert (tables == block).sum() == 1, "a written block has two owners"
                writes[place] = key
        return writes

    def recur(self, batch, s, history, offset):
        read, write, past = batch.read_slots[s], batch.write_slots[s], batch.past_lens[s]
        assert 0 < read < self.plan.num_slots and 0 < write < self.plan.num_slots
        assert (batch.write_slots == write).sum() == 1, "a written slot has two owners"
        assert (batch.read_slots == write).sum() == (read == write), "another reads a written slot"
        if past:
            assert self.cache["slot", read] == (history[:past], offset), "a slot is stale"
        return {("slot", write): (history, offset)}

    def check_limits(self, batch):
        lens, rows = batch.query_lens, batch.logit_rows.tolist()
        assert lens.min() >= 1 and batch.context_lens.max() <= self.context
        assert len(lens) <= self.limits.max_num_seqs
        assert lens.sum() == len(batch.token_ids) <= self.limits.max_num_batched_tokens
        assert len(rows) <= self.limits.max_logit_rows
        assert rows == sorted(set(rows)) and set(batch.query_start[1:] - 1) <= set(rows)
        if not self.capabilities.mixed_batches:
            assert lens.max() == 1 or lens.min() > 1
        if self.capabilities.static_shapes:
            assert any(
                len(lens) <= bucket.sequences
                and lens.max() <= bucket.query_len
                and batch.context_lens.max() <= bucket.context_len
                and len(rows) <= bucket.logit_rows
                for bucket in self.capabilities.buckets
            )
