"""Faults in pooling, bidirectional attention, input embeddings and LoRA, planted in `cpu`."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import sdk
from engine.contract import Feature, Host, LoraMatrices
from engine.cpu import CpuPlatform
from engine_conformance._running import CHECKS
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._platform import PlatformUnderTest
from engine_conformance._running._runner import run_check

from support.faulty import FaultyPlatform
from support.template import WITH_BUCKET, added, edit, planted

ROLES = {"ops": sdk.TorchOps, "attention": sdk.ReferenceAttention, "worker": sdk.TorchWorker}


class Platform(FaultyPlatform):
    roles = ROLES

    def create_attention(self, config):
        return self.classes["attention"](sdk.TorchDevice(config))

    def create_worker(self, config):
        device, parts = (
            sdk.TorchDevice(config),
            (self.create_attention(config), self.create_compiler(config)),
        )
        return self.classes["worker"](device, *parts, ops=self.classes["ops"](device))


def outcome(platform, id, folder):
    probe = platform.probe(Host(packages={"torch": "2"}))
    under_test = PlatformUnderTest(
        name="acme", platform=platform, probe=probe, simulate=False, options={}
    )
    return run_check(Harness(under_test, folder), CHECKS[f"feature.{id}"])


def in_batch(name, change):
    """The worker sees that field changed, where the batch has it."""

    def fault(forward, batch):
        given = getattr(batch, name)
        forward(batch if given is None else replace(batch, **{name: change(given, batch)}))

    return "worker", "forward", fault


def memory(method):
    return vars(method.__self__).setdefault("memory", {})


def done(value):
    future = Future()
    future.set_result(value)
    return future


def in_rows(change):
    return "worker", "read_outputs", lambda read: done(change(read().result()))


def one_buffer(read):
    rows = read().result()
    buffer = memory(read).setdefault("rows", np.empty((512, rows.shape[1]), np.float32))
    buffer[: len(rows)] = rows
    return done(buffer[: len(rows)])


def read_when_asked(read):
    class Lazy(Future):
        def result(self, timeout=None):
            return read().result()

    future = Lazy()
    future.set_result(None)
    return future


def as_layer(**changes):
    def fault(attend, layer, *rest):
        fields = {name: change(layer) for name, change in changes.items()}
        return attend(replace(layer, **fields), *rest)

    return "attention", "attend", fault


def sequence_ends(_, batch):
    return batch.context_lens.repeat(batch.query_lens)


def one_too_far(ends, batch):
    return np.minimum(ends + (ends > batch.positions + 1), sequence_ends(ends, batch))


def spans_merged(ends, batch):
    """Every span of a sequence's chunk ends where the last does."""
    inside = np.where(ends > batch.positions + 1, ends, 0)
    last = np.maximum.reduceat(inside, batch.query_start[:-1]).repeat(batch.query_lens)
    return np.where(inside, last, ends)


def sees_the_next_sequence(attend, layer, q, k, v, cache, meta):
    """A kernel for packed tokens, whose spans are one token too long."""
    out = attend(layer, q, k, v, cache, meta)
    if layer.bidirectional and layer.window is None and len(q) > 21:
        keys, values = (part[:22].repeat_interleave(2, 1) for part in (k, v))
        weights = (torch.einsum("qhd,khd->hqk", q[:21], keys) * layer.scale).softmax(-1)
        out[:21] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)
    return out


def window_both_ways(plan, batch, bucket):
    meta = plan(batch, bucket)
    if batch.attention_ends is not None:
        near = replace(batch, attention_ends=np.minimum(batch.attention_ends, batch.positions + 5))
        meta.bidirectional_groups[5] = plan(near, bucket).bidirectional_groups[5]
    return meta


def stale_ends(forward, batch):
    """Where a step has none, its tokens see as far ahead as those of the step before."""
    kept, ends = memory(forward), batch.attention_ends
    if ends is None and "ahead" in kept:
        ends = batch.positions + np.resize(kept["ahead"], len(batch.positions))
        ends = np.maximum.accumulate(np.minimum(ends, sequence_ends(ends, batch)))
    elif ends is not None:
        kept["ahead"] = ends - batch.positions
    forward(replace(batch, attention_ends=ends))


def embeddings_buffer(cleared):
    """One buffer for all steps, of which `cleared(batch, the batch before)` rows are zeroed."""

    def fault(forward, batch):
        kept, count = memory(forward), len(batch.token_ids)
        buffer = kept.setdefault("buffer", np.zeros((64, 40), np.float32))
        buffer[: cleared(batch, kept.get("batch", batch))] = 0
        kept["batch"] = batch
        if batch.input_embeddings is not None:
            buffer[batch.embedding_rows] = batch.input_embeddings
        rows = np.arange(count, dtype=np.int32)
        forward(replace(batch, input_embeddings=buffer[:count].copy(), embedding_rows=rows))

    return "worker", "forward", fault


def none_in_decode_steps(forward, batch):
    if batch.query_lens.max() == 1:
        batch = replace(batch, input_embeddings=None, embedding_rows=None)
    forward(batch)


def merged_with_the_old(merge):
    def fault(load, slot, adapter):
        adapter = memory(load)[slot] = merge(memory(load).get(slot, {}), adapter)
        load(slot, adapter)

    return "worker", "load_lora", fault


def by_part(merge):
    def merge_all(old, new):
        return {
            name: [merge(*pair) for pair in zip(old.get(name, parts), parts, strict=True)]
            for name, parts in new.items()
        }

    return merged_with_the_old(merge_all)


def higher_ranks_kept(old, new):
    if not (old and new):
        return new
    rank = len(new.a)
    return LoraMatrices(a=np.vstack([new.a, old.a[rank:]]), b=np.hstack([new.b, old.b[:, rank:]]))


def scaled_by_the_rank(_, part):
    return part and replace(part, b=part.b * len(part.a) / 16)


def masked_by_a_product(_, y, x, target, slots):
    own = slots[:, None] == target.slot_of_rank
    for a, columns in zip(target.a, target.parts, strict=True):
        y[:, columns] += (x @ a.flatten(0, 1).T * own) @ target.b.flatten(0, 1)[:, columns]
    return y


def with_slots(change):
    return "ops", "add_lora", lambda add, y, x, target, slots: add(y, x, target, change(slots))


def stale_slots(forward, batch):
    kept = memory(forward)
    if batch.lora_slots is not None:
        kept["slots"] = batch.lora_slots
    forward(replace(batch, lora_slots=np.resize(kept["slots"], len(batch.past_lens))))


def compiles_again(load, slot, adapter):
    load.__self__._compiler.compile(load, (), None, None)
    load(slot, adapter)


def traces_again(load, slot, adapter):
    """The next step runs the model once more, as a tracer does."""
    worker = load.__self__

    def forward(batch):
        del worker.forward
        worker.forward(batch)
        worker.forward(batch)

    worker.forward = forward
    load(slot, adapter)


# For each check: what the finding must mention, then the role, the method and the fault.
# fmt: off
FAULTS = {
    "pooling": {
        "one buffer for all steps": ("a later step changed", "worker", "read_outputs", one_buffer),
        "read after the next step": ("float32[300,", "worker", "read_outputs", read_when_asked),
        "in 16 bits": ("float16", *in_rows(lambda rows: rows.astype(np.float16))),
        "256 rows at most": ("float32[256,", *in_rows(lambda rows: rows[:256])),
        "padding kept": ("float32[65,", *in_rows(lambda rows: np.pad(rows, [(0, 1), (0, 0)]))),
        "logprobs for rows": (
            "decoder", *in_rows(lambda rows: torch.tensor(rows).log_softmax(1).numpy())),
        "the last rows for those asked for": ("decoder", *in_batch(
            "logit_rows", lambda rows, b: np.arange(len(b.positions))[-len(rows):])),
        "an encoder's causal mask": ("encoder", *in_batch("attention_ends", lambda *_: None)),
    },
    "bidirectional-attention": {
        "causal mask kept": ("a bidirectional", *in_batch("attention_ends", lambda *_: None)),
        "the whole sequence for a span": ("", *in_batch("attention_ends", sequence_ends)),
        "one past a span's end": ("", *in_batch("attention_ends", one_too_far)),
        "spans merged": ("position 2 ", *in_batch("attention_ends", spans_merged)),
        "the next sequence seen": ("", "attention", "attend", sees_the_next_sequence),
        "ahead by a tile at most": ("", *in_batch(
            "attention_ends", lambda ends, b: np.minimum(ends, b.positions + 65))),
        "spans in causal layers": ("a causal layer", *as_layer(bidirectional=lambda _: True)),
        "window dropped": ("a window", *as_layer(window=lambda _: None)),
        "window both ways": ("a window", "attention", "plan", window_both_ways),
        "spans of the step before": ("", "worker", "forward", stale_ends),
    },
    "input-embeddings": {
        "dropped": ("", *in_batch("input_embeddings", lambda *_: None)),
        "rows taken as positions": ("", *in_batch(
            "embedding_rows", lambda r, b: b.positions[r] % len(b.positions))),
        "never cleared": ("", *embeddings_buffer(lambda *_: 0)),
        "not cleared in a step with none": ("", *embeddings_buffer(
            lambda batch, _: 64 * (batch.input_embeddings is not None))),
        "what was padding is not cleared": ("", *embeddings_buffer(
            lambda *batches: min(len(batch.token_ids) for batch in batches))),
        "none in decode steps": ("position 20 ", "worker", "forward", none_in_decode_steps),
    },
    "lora": {
        "missing targets kept": ("fewer targets", *merged_with_the_old(lambda old, new: old | new)),
        "missing parts kept": ("fewer targets", *by_part(lambda old, new: new or old)),
        "higher ranks kept": ("lower ranks", *by_part(higher_ranks_kept)),
        "an empty one ignored": ("3 nothing", *merged_with_the_old(lambda old, new: new or old)),
        "scaled by its rank": ("in one batch", *by_part(scaled_by_the_rank)),
        "the first row's slot for all": ("", *with_slots(lambda slots: slots[:1].expand_as(slots))),
        "a slot for each tile": ("", *with_slots(lambda s: s[torch.arange(len(s)) // 16 * 16])),
        "slot 0 is the first": ("", *with_slots(lambda slots: slots.clamp(min=1))),
        "the last slot is none": ("", *with_slots(lambda slots: slots % 3)),
        "slots of the step before": ("no adapter", "worker", "forward", stale_slots),
        "another slot's NaN": ("nan", "ops", "add_lora", masked_by_a_product),
        "a compilation": ("compilations", "worker", "load_lora", compiles_again),
        "a new trace": ("traced again", "worker", "load_lora", traces_again),
    },
}
# fmt: on


@pytest.mark.parametrize(("id", "name"), [(id, name) for id in FAULTS for name in FAULTS[id]])
def test_a_planted_fault_is_caught_by_its_check(id, name, tmp_path):
    mention, *fault = FAULTS[id][name]
    (finding,) = outcome(Platform(*fault), id, tmp_path).findings
    assert "Traceback" not in finding.found, "the check must see it, and not trip over it"
    assert mention in finding.found


@pytest.mark.parametrize("platform", [Platform, CpuPlatform])
@pytest.mark.parametrize("id", FAULTS)
def test_without_a_fault_the_check_passes(id, platform, tmp_path):
    found = outcome(platform(), id, tmp_path)
    assert (found.findings, found.skipped) == ((), None)


def test_running_the_model_more_often_for_adapters_is_not_taken_for_a_new_trace(tmp_path):
    def twice_with_adapters(forward, batch):
        for _ in range(1 if batch.lora_slots is None else 2):
            forward(batch)

    found = outcome(Platform("worker", "forward", twice_with_adapters), "lora", tmp_path)
    assert (found.findings, found.skipped) == ((), None)


@pytest.mark.parametrize("id", FAULTS)
def test_an_undeclared_feature_is_a_skip_that_says_so(id, tmp_path):
    class Bare(CpuPlatform):
        def capabilities(self, *arguments):
            return replace(super().capabilities(*arguments), features=frozenset[Feature]())

    assert "declare" in outcome(Bare(), id, tmp_path).skipped


PADDED = edit(
    "Bucket(sequences=4, query_len=1, context_len=4096, logit_rows=4),",
    "Bucket(sequences=4, query_len=1, context_len=4096, logit_rows=4),"
    " Bucket(sequences=4, query_len=64, context_len=4096, logit_rows=70, total_tokens=72),",
)
# The recording keeps its host values, so the backend reads the batch from elsewhere.
RECORDED = (
    edit("return sdk.EagerCompiler()", "return sdk.GraphCompiler(Graph)")
    + added(
        "class Graph:\n"
        "    def capture(self, run):\n        self.run = run\n        return run()\n"
        "    def replay(self, inputs):\n        self.run()"
    )
    + edit("        return Meta(", "        self.meta = Meta(")
    + edit(
        "context_lens.tolist(),\n        )", "context_lens.tolist(),\n        )\n        return ()"
    )
    + edit("        cache.keys.flatten", "        meta = self.meta\n        cache.keys.flatten")
)


def test_the_template_needs_only_to_declare_three_of_them_also_with_graphs(tmp_path):
    names = "Feature.OVERLAP, Feature.POOLING, Feature.INPUT_EMBEDDINGS, Feature.LORA,"
    edits = edit("Feature.OVERLAP,", names) + WITH_BUCKET + PADDED + RECORDED
    with planted(tmp_path, edits) as harness:
        for id in "pooling", "input-embeddings", "lora":
            found = run_check(harness, CHECKS[f"feature.{id}"])
            assert (found.findings, found.skipped) == ((), None)
