"""Faults that give plausible wrong text, planted in the template. Each is caught by its check.

They crash nothing, so they share this process.
"""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from engine.contract import Feature
from engine_conformance._running import CHECKS
from engine_conformance._running._runner import run_check

from support import template
from support.template import (
    WITH_BUCKET,
    WORKER,
    adjusted,
    compiler,
    declared,
    edit,
    ops,
    overridden,
    sampler,
    worker,
)


def stored_weights(key):
    """Ops that keep what they have packed on disk, under a key of their own."""
    return ops(f"""
def constant(self, weight):
    config = self.device.config
    config.cache_dir.mkdir(parents=True, exist_ok=True)
    path = config.cache_dir / ({key})
    if not path.exists():
        torch.save(super().constant(weight), path)
    return torch.load(path).to(self.device.dtype)
""")


FAULTS = {
    "mask sees the next token": ("attention.causal", edit("distance >= 0", "distance >= -1")),
    "KV heads taken in turn": (
        "attention.grouped-heads",
        edit(
            "repeat_interleave(layer.heads // layer.kv_heads, dim=1)",
            "repeat(1, layer.heads // layer.kv_heads, 1)",
        ),
    ),
    "head cut to a power of two": (
        "attention.head-size-80",
        edit(
            "q.float(),",
            "q.float() * (torch.arange(q.shape[2]) < 1 << q.shape[2].bit_length() - 1),",
        ),
    ),
    "scale assumed": ("attention.scale", edit("layer.scale", "layer.head_size**-0.5")),
    "window ignored": ("attention.window", edit("layer.window is not None", "False")),
    "window one too wide": ("attention.window", edit("< layer.window", "<= layer.window")),
    "softcap accepted and ignored": (
        "attention.softcap",
        edit("layer.softcap is not None", "False"),
    ),
    "first sequence's blocks for all": (
        "attention.batched",
        edit("upload(batch.block_tables)", "upload(batch.block_tables[0 * batch.past_lens])"),
    ),
    "chunk masked as a whole prompt": (
        "attention.chunked",
        edit(
            "positions[length - len(q) : length,",
            "positions[slice(len(q)) if len(q) > 1 else slice(-1, None),",
        ),
    ),
    "blocks read in sorted order": (
        "attention.chunked",
        edit("part[blocks]", "part[blocks[: -(-length // 16)].sort().values]"),
    ),
    "blocks cleared for a new sequence": (
        "attention.shared-prefix",
        edit(
            "        sequences = zip(",
            "        seen = vars(self).setdefault(str(layer), {})\n"
            "        for row in meta.block_tables.tolist():\n"
            "            if row[1:2] > [0] and seen.setdefault(row[0], row[1]) != row[1]:\n"
            "                cache.values[row[0]] = 0\n"
            "        sequences = zip(",
        ),
    ),
    "write runs on into the next block": (
        "attention.isolation",
        edit(
            "        cache.values.flatten",
            "        cache.values.flatten(0, 1)[meta.slots[-1] + 1 :][:1] = v[-1]\n"
            "        cache.values.flatten",
        ),
    ),
    "padding written to slot -1": (
        "attention.isolation",
        WITH_BUCKET
        + edit("slots.astype(", "np.where(slots < 16, -1, slots).astype(")
        + edit("index_copy_(0, meta.slots,", "index_put_((meta.slots,),"),
    ),
    "stale tail masked and read": ("attention.stale", edit("[:length] for", " for")),
    "graph replays its example's rows": (
        "compiler.buckets",
        WITH_BUCKET
        + compiler("return (lambda *a: fn(*a[:3], example_inputs[3])) if bucket else fn"),
    ),
    "epsilon ignored": (
        "ops.rms-norm",
        ops("def rms_norm(self, x, weight, eps):\n    return super().rms_norm(x, weight, 1e-6)"),
    ),
    "residual overwritten": (
        "ops.add-rms-norm",
        ops("""
def add_rms_norm(self, x, residual, weight, eps):
    return self.rms_norm(residual.add_(x), weight, eps), residual
"""),
    ),
    "rope turns backwards": (
        "ops.rope",
        ops("def rope(self, q, k, cos, sin):\n    return super().rope(q, k, cos, -sin)"),
    ),
    "every gate is silu": (
        "ops.gated-activation",
        ops("def gated_activation(self, x, kind):\n    return super().gated_activation(x, 'silu')"),
    ),
    "experts always renormalized": (
        "feature.experts",
        ops("def experts(self, *a):\n    return super().experts(*a[:5], True, a[6])"),
    ),
    "experts keep a graph's routing, and torch code rules graphs out": (
        "feature.experts",
        WITH_BUCKET
        + edit("buckets=", "buckets=() if Feature.TORCH_MODULES in model.requires else ")
        + ops("""
def experts(self, x, logits, gate_up, down, top_k, *rest):
    if self.device.config.capabilities.buckets:
        logits = vars(self).setdefault(f"{len(x)} {top_k}", logits)
    return super().experts(x, logits, gate_up, down, top_k, *rest)
"""),
    ),
    "freed window masked and read": (
        "feature.cache-groups",
        edit("Feature.OVERLAP,", "Feature.OVERLAP, Feature.CACHE_GROUPS,"),
    ),
    "padding passes through the state": (
        "feature.causal-conv",
        WITH_BUCKET
        + edit("Feature.OVERLAP,", "Feature.OVERLAP, Feature.CAUSAL_CONV,")
        + edit(WORKER, f"{WORKER}, recurrence=Faulty(_device(config))")
        + overridden(
            "sdk.TorchRecurrence",
            """
def plan(self, batch, bucket):
    meta = super().plan(batch, bucket)
    meta.groups[0].write[len(batch.past_lens) :] = meta.groups[0].write[0].item()
    return meta
""",
        ),
    ),
    "carried rows ignored": (
        "feature.overlap",
        worker("def forward(self, b):\n    super().forward(replace(b, carried_rows=None))"),
    ),
    "temperature ignored": (
        "sampling.temperature",
        sampler("replace(s, temperature=np.sign(s.temperature))"),
    ),
    "top-k one too many": ("sampling.top-k", sampler("replace(s, top_k=s.top_k + (s.top_k > 0))")),
    "first row's top-k for all": (
        "sampling.top-k",
        sampler("replace(s, top_k=s.top_k[0 * s.top_k])"),
    ),
    "top-p ignored": ("sampling.top-p", sampler("replace(s, top_p=s.top_p**0)")),
    "min-p ignored": ("sampling.min-p", sampler("replace(s, min_p=s.min_p * 0)")),
    "seed mixed with the row": (
        "sampling.seeds",
        sampler("replace(s, seeds=s.seeds + np.arange(len(s.seeds), dtype=np.uint64))"),
    ),
    "forced id 0 taken for off": (
        "sampling.forced-ids",
        sampler("replace(s, forced_ids=s.forced_ids - (s.forced_ids == 0))"),
    ),
    "logprobs after temperature": (
        "sampling.logprobs",
        sampler("s")
        + edit(
            "sample(logits, s)",
            "sample(logits / torch.tensor(s.temperature + (s.temperature == 0))[:, None], s)",
        ),
    ),
    "penalty ignored": ("sampling.repetition-penalty", adjusted("repetition_penalty=1")),
    "bias ignored": ("sampling.bias", adjusted("bias=np.zeros_like(a.bias)")),
    "mask ignored": ("sampling.masks", adjusted("allowed=None")),
    "huge top-k raises": (
        "sampling.boundaries",
        sampler("[s][int(s.top_k.max()) // 128]"),
    ),
    "wrong in the second dtype only": (
        "setting.dtypes",
        ops("def softcap(self, x, c):\n    return x if x.itemsize == 2 else c * (x / c).tanh()"),
    ),
    "quantization ignored": ("setting.quantization", declared("quantizations=('int8',)")),
    "KV dtype ignored": ("setting.kv-cache-dtype", declared("kv_cache_dtypes=('bfloat16',)")),
    "cache key lacks the weights": (
        "compiler.cache",
        stored_weights("weight.name + config.dtype"),
    ),
    "cache key lacks the dtype": (
        "compiler.cache",
        stored_weights("weight.name + str(weight.read().nansum().item())"),
    ),
    "compiles a new shape late": (
        "compiler.warm-up",
        worker("""
def forward(self, batch):
    if len(batch.token_ids) > 8:
        self._compiler.compile(print, (), None, self._config.cache_dir)
    super().forward(batch)
"""),
    ),
    "dynamo recompiles": (
        "compiler.warm-up",
        compiler(
            "same = torch.compile(lambda x: x + 0, backend='eager', dynamic=False)\n"
            "    return lambda ids, *rest: fn(same(ids), *rest)"
        ),
    ),
    "second close raises": (
        "worker.close",
        worker("def close(self):\n    del self._steps"),
    ),
    "load returns None": ("worker.runs", worker("def load(self, m):\n    super().load(m)")),
    "sample returns no future": (
        "worker.runs",
        worker("def sample(self, s):\n    return super().sample(s).result()"),
    ),
    "static shapes without buckets": ("platform.capabilities", declared("static_shapes=True")),
    "sdk patched at load": (
        "worker.patches",
        worker("""
def load(self, model):
    sdk.TorchOps.scale = lambda self, x, factor: x * factor
    return super().load(model)
"""),
    ),
}


@pytest.fixture
def planted(tmp_path):
    with ExitStack() as stack:
        yield lambda edits: stack.enter_context(template.planted(tmp_path, edits))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_by_its_check(planted, name):
    check, edits = FAULTS[name]
    (finding,) = run_check(planted(edits), CHECKS[check]).findings
    assert finding.check == check
    assert Path(finding.file).parent.name == "engine_acme"
    line = Path(finding.file).read_text().splitlines()[finding.line - 1]
    if name in ("huge top-k raises", "second close raises"):
        assert re.search("IndexError|AttributeError", finding.found)
    else:
        assert "Traceback" not in finding.found, "the check must see it, and not trip over it"
        assert re.search(r"def |class |lambda", line)


@pytest.mark.slow
@pytest.mark.parametrize("edits", [[], WITH_BUCKET], ids=["as written", "with a bucket"])
def test_without_a_fault_nothing_is_found(planted, edits):
    harness = planted(edits)
    outcomes = [run_check(harness, check) for check in CHECKS.values() if not check.whole_engine]
    assert [finding for outcome in outcomes for finding in outcome.findings] == []
    skipped = {"attention.softcap", "setting.quantization", "setting.kv-cache-dtype"}
    skipped |= {"memory.estimate"}
    declared = harness.under_test.capabilities().features
    skipped |= {"feature.packed"} | {
        f"feature.{feature.replace('_', '-')}"
        for feature in set(Feature) - declared - {Feature.TENSOR_PARALLEL}
    }
    skipped |= set() if edits else {"compiler.buckets"}
    assert {outcome.check for outcome in outcomes if outcome.skipped} == skipped


def test_the_sdk_gives_the_template_these_features_with_static_shapes_too(planted):
    """As docs/writing-a-plugin.md says."""
    free = "PRIMITIVES ROUTED_EXPERTS ROPE_POSITIONS CAUSAL_CONV GATED_DELTA_RULE SELECTIVE_SCAN"
    features = "".join(f" Feature.{name}," for name in free.split())
    harness = planted(WITH_BUCKET + edit("Feature.OVERLAP,", f"Feature.OVERLAP,{features}"))
    for name in free.lower().replace("_", "-").split():
        outcome = run_check(harness, CHECKS[f"feature.{name}"])
        assert (outcome.findings, outcome.skipped) == ((), None)


@pytest.mark.parametrize(
    "edits",
    [
        FAULTS["rope turns backwards"][1],
        ops("def rope(self, q, k, cos, sin):\n    return q * np.nan, k"),
        ops("def rope(self, q, k, cos, sin):\n    raise RuntimeError('no kernel')"),
    ],
    ids=["wrong", "NaN", "error"],
)
def test_a_faulty_op_is_not_blamed_on_its_neighbours(planted, edits):
    harness = planted(edits)
    ids = ["attention.causal", "ops.linear", "ops.rope", "ops.softcap"]
    assert [id for id in ids if run_check(harness, CHECKS[id]).findings] == ["ops.rope"]


def test_a_refusal_in_the_middle_of_a_step_is_no_skip(planted):
    harness = planted(worker("def forward(self, batch):\n    raise Unsupported('too late')"))
    assert run_check(harness, CHECKS["attention.chunked"]).findings


def test_what_every_platform_must_do_cannot_be_refused(planted):
    harness = planted(worker("def load(self, model):\n    raise Unsupported('no')"))
    for id in "worker.runs", "sampling.greedy", "attention.chunked":
        assert run_check(harness, CHECKS[id]).findings
    assert run_check(harness, CHECKS["attention.window"]).skipped


@pytest.mark.parametrize("feature", Feature)
def test_every_feature_has_a_check(feature):
    assert f"feature.{feature.replace('_', '-')}" in CHECKS
