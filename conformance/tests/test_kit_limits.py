"""Mistakes that tiny models hide, planted in the template. Each is caught by a check that names it.

They are of three families: a large quantity, an extreme value, and two features at once.
"""

from pathlib import Path

import pytest

from engine_conformance._running import CHECKS
from engine_conformance._running._checks import _sizes
from engine_conformance._running._runner import run_check

from support.template import (
    WITH_BUCKET,
    WORKER,
    adjusted,
    edit,
    ops,
    overridden,
    planted,
    sampler,
    worker,
)

SOFTCAP = edit("any(layer.softcap is not None for layer in model.layers)", "False") + edit(
    "    weights = scores",
    "    if layer.softcap:\n        scores = (scores / layer.softcap).tanh() * layer.softcap\n"
    "    weights = scores",
)
MASKED = "scores.masked_fill(~visible, -torch.inf)"


def in_batch(change, condition="True"):
    return worker(f"""
def forward(self, b):
    super().forward(replace(b, {change}) if {condition} else b)
""")


def of_logits(change):
    return sampler("s") + edit("sample(logits, s)", f"sample({change}, s)")


def in_result(change):
    return worker(f"""
def sample(self, sampling):
    r, future = super().sample(sampling).result(), type(super().sample(sampling))()
    future.set_result(replace(r, {change}))
    return future
""")


def features(*names):
    return edit("Feature.OVERLAP,", "".join(f"Feature.{name}," for name in ("OVERLAP", *names)))


# fmt: off
# The check, words of its finding, and the edits.
MISTAKES = {
    "weights read with .numpy()": ("weights.stored-dtypes", "stored in bfloat16", ops("""
def constant(self, weight):
    return torch.tensor(weight.read().numpy()).to(self.device.dtype)
""")),
    "block tables modulo 8 sequences": ("size.sequences", "20 sequences", edit(
        "upload(batch.block_tables)",
        "upload(batch.block_tables[np.arange(len(batch.past_lens)) % 8])")),
    "token ids in int16": ("size.token-ids", "after token 32,771", in_batch(
        "token_ids=b.token_ids.astype(np.int16).astype(np.int32) % self._config.model.vocab_size",
        "b.token_ids.max() > 999")),
    "rms_norm in float16": ("values.norms", "a channel of 3,000", ops("""
def rms_norm(self, x, weight, eps):
    squares = (x * x).half().float() if x.abs().max() > 99 else (x * x).float()
    return (x * torch.rsqrt(squares.mean(-1, keepdim=True) + eps)).to(x.dtype) * weight
""")),
    "positions in bfloat16 for the mask": ("size.context", "300 tokens of context", edit(
        "torch.arange(len(k), device=q.device)", "torch.arange(len(k)).bfloat16()")),
    "block_bytes leaves out the values": (
        "memory.cache-size", "2.00 times", edit("elements = 2 * ", "elements = ")),
    "attend keeps each query": ("memory.leak", "a leak", edit(
        "        sequences = zip(",
        "        vars(self).setdefault('seen', []).append(q)\n        sequences = zip(")),

    "transposed weights read as they lie": ("weights.stored-dtypes", "not contiguous", ops("""
def matrix(self, weight):
    stored = weight.read()
    return stored.as_strided(weight.shape, (weight.shape[1], 1)).to(self.device.dtype)
""")),
    "weights cleared to save memory": ("weights.stored-dtypes", "was changed", ops("""
def matrix(self, weight):
    stored = weight.read()
    placed = stored.to(self.device.dtype, copy=True)
    stored.zero_()
    return placed
""")),
    "chosen ids in uint16": ("size.token-ids", "after token 65,539", in_result(
        "token_ids=r.token_ids.astype(np.uint16).astype(np.int32)")),
    "ranks in int16": ("size.token-ids", "a rank from", in_result(
        "ranks=r.ranks if r.ranks is None else r.ranks.astype(np.int16).astype(np.int32)")),
    "bias ids in uint16": ("size.token-ids", "with a bias", adjusted(
        "bias_ids=a.bias_ids % 65536")),
    "top-k capped at 1,024": ("size.top-k", "70,000", sampler(
        "replace(s, top_k=np.minimum(s.top_k, 1024))")),
    "top-p among the 2,048 likeliest": ("size.top-k", "top_p", sampler(
        "replace(s, top_k=np.where((s.top_p < 1) & (logits.shape[1] > 2048), 2048, s.top_k))")),
    "sequence elements in uint8": ("size.sequences", "300 sequences", edit(
        "upload(batch.block_tables)",
        "upload(batch.block_tables[np.arange(len(batch.past_lens)).astype(np.uint8)])")),
    "a buffer for 4,096 tokens": ("size.step-tokens", "8,192 tokens", ops("""
def add_rms_norm(self, x, residual, weight, eps):
    normal, total = super().add_rms_norm(x, residual, weight, eps)
    normal[4096:] = 0
    return normal, total
""")),
    "logit rows in float16": ("size.step-tokens", "2,100 tokens", in_batch(
        "logit_rows=np.minimum(b.logit_rows.astype(np.float16), len(b.positions) - 4)"
        ".astype(np.int32)", "len(b.positions) > 999")),
    "positions in uint16": ("size.context", "131,072 tokens", ops("""
def take_rows(self, x, rows):
    return super().take_rows(x, rows % 65536)
""")),
    "keys past 32,768 left out": ("size.context", "33,000 tokens", edit(
        "visible = distance >= 0", "visible = (distance >= 0) & (positions < 32768)")),
    "window in uint16": ("size.window", "a window of 66001", edit(
        "< layer.window", "< layer.window % 65536")),
    "window in uint8": ("size.window", "a window of 261", edit(
        "< layer.window", "< layer.window % 256")),
    "block numbers in uint16": ("size.block-numbers", "66,000 blocks", in_batch(
        "block_tables=b.block_tables % 65536")),
    "slots through float16": ("size.block-numbers", "66,000 blocks", edit(
        "slots.astype(np.int64)", "slots.clip(0, 65000).astype(np.float16).astype(np.int64)")),
    "64 heads at most": ("size.heads", "128 heads", edit(
        "q.float(),", "q.float() * (torch.arange(q.shape[1]) < 64)[:, None],")),
    "a tile of 256 channels": ("size.head-size", "head size 512", edit(
        "q.float(),", "q.float() * (torch.arange(q.shape[2]) < 256),")),
    "a norm sums 16,384 columns": ("size.width", "18432 columns", ops("""
def rms_norm(self, x, weight, eps):
    squares = (x[..., :16384] ** 2).sum(-1, keepdim=True) / x.shape[-1]
    return x * torch.rsqrt(squares + eps) * weight
""")),
    "expert numbers in uint8": ("size.experts", "10 of 512", ops("""
def experts(self, x, router, gate_up, down, *rest):
    return super().experts(x, router, gate_up[torch.arange(len(down)) % 256], down, *rest)
""")),

    "eps at least 1e-5": ("values.norms", "eps 1e-06", ops("""
def rms_norm(self, x, weight, eps):
    return super().rms_norm(x, weight, max(eps, 1e-5))
""")),
    "eps in float16": ("values.norms", "eps 1e-12", ops("""
def rms_norm(self, x, weight, eps):
    return super().rms_norm(x, weight, float(np.float16(eps)))
""")),
    "silu overflows": ("values.activations", "silu", ops("""
def activation(self, x, kind):
    return x * x.exp() / (1 + x.exp()) if kind == "silu" else super().activation(x, kind)
""")),
    "tanh overflows": ("values.activations", "softcap", ops("""
def softcap(self, x, cap):
    grown = (2 * x / cap).exp()
    return cap * (grown - 1) / (grown + 1)
""")),
    "inputs of linear clamped to float16's range": ("values.activations", "linear", ops("""
def linear(self, x, matrix, bias):
    return super().linear(x.clamp(-65504, 65504), matrix, bias)
""")),
    "softmax without its maximum": ("values.scores", "scores from -640", edit(
        f"{MASKED}.softmax(-1)", f"torch.nn.functional.normalize({MASKED}.exp(), 1, -1, 0)")),
    "a mask of -10,000": ("values.scores", "scores from -20,480", edit("-torch.inf", "-1e4")),
    "logits cut off at -100": ("values.logits", "near -250", of_logits("logits.clamp_min(-100)")),

    "a window's kernel has no softcap": ("pairs.layers", "a window and softcap", SOFTCAP + edit(
        "if layer.softcap:", "if layer.softcap and not layer.window:")),
    "a window's kernel assumes the scale": ("pairs.layers", "a window and scale", edit(
        "* layer.scale", "* (layer.head_size**-0.5 if layer.window else layer.scale)")),
    "rope positions lost with overlap": (
        "pairs.features", "rope_positions",
        features("ROPE_POSITIONS") + in_batch("rope_positions=None", "b.carried_rows is not None")),
    "state read from the wrong slot with rope positions": (
        "pairs.features", "taps",
        features("ROPE_POSITIONS", "CAUSAL_CONV")
        + in_batch("read_slots=b.write_slots", "b.rope_positions is not None")),
    "stale NaN read in bfloat16 alone": ("pairs.settings", "bfloat16", edit(
        "[:length] for", "[: length if q.itemsize == 4 else None] for")),
    "a bucket is assumed without graphs": (
        "pairs.settings", "enforce_eager", WITH_BUCKET + in_batch(
            "block_tables=b.block_tables[0 * b.past_lens]", "self._config.enforce_eager")),
    "a penalty lost beside a mask": ("pairs.sampling", "a penalty and a mask", adjusted(
        "repetition_penalty=a.repetition_penalty if a.allowed is None else 1")),
    "top-k lost beside a bias": ("pairs.sampling", "top_k and a bias", sampler(
        "replace(s, top_k=s.top_k * ~np.isin(np.arange(len(s.top_k)), "
        "[a.row for a in s.adjustments if len(a.bias)]))")),

    "block_bytes counts 2 bytes a number": ("memory.cache-size", "2.00 times", edit(
        "self._device.dtype.itemsize", "2")),
    "slot_bytes too small": (
        "memory.cache-size", "slot_bytes",
        features("CAUSAL_CONV")
        + edit(WORKER, f"{WORKER}, recurrence=Faulty(_device(config))")
        + overridden("sdk.TorchRecurrence", """
def slot_bytes(self, spec):
    return super().slot_bytes(spec) // 2
""")),
    "an estimate that counts the cache twice": ("memory.estimate", "bytes a block", edit(
        "    def create_worker(",
        "    def refine_memory_estimate(self, config, plain):\n"
        "        twice = tuple(2 * size for size in plain.block_bytes)\n"
        "        return type(plain)(**vars(plain) | {'block_bytes': twice})\n\n"
        "    def create_worker(")),
    "a module keeps each batch": ("memory.leak", "a leak", edit(
        "        slots = sdk.token_slots",
        "        globals().setdefault('LOG', []).append(batch)\n        slots = sdk.token_slots")),
    "a slot is written once": ("attention.rejected-drafts", "the full context", edit(
        "        cache.values.flatten(0, 1).index_copy_(0, meta.slots, v)",
        "        cache.values.flatten(0, 1).index_add_(0, meta.slots, v)")
        + edit("torch.empty_like", "torch.zeros_like")),
    "NaN logits called finite": ("sampling.nan", "logits that are NaN", in_result(
        "finite=np.ones(len(r.token_ids), bool)")),
    "a tracing compiler meets a new shape": ("compiler.warm-up", "traced for", worker("""
def forward(self, batch):
    super().forward(batch)
    traced = vars(self).setdefault("traced", set())
    if len(batch.token_ids) not in traced:
        traced.add(len(batch.token_ids))
        super().forward(batch)
""")),
}
# fmt: on
SLOW = ("size.context", "size.window", "size.step-tokens", "size.token-ids", "size.top-k")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (MISTAKES[n][0] in SLOW)) for n in MISTAKES],
)
def test_a_mistake_is_caught_by_a_check_that_names_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_sizes, "_SIMULATION_SECONDS", float("inf"))
    check, words, edits = MISTAKES[name]
    with planted(tmp_path, edits) as harness:
        (finding,) = run_check(harness, CHECKS[check]).findings
    assert words in f"{finding.expected}\n{finding.found}"
    assert Path(finding.file).parent.name == "engine_acme"
    if name != "weights read with .numpy()":
        assert "Traceback" not in finding.found, "the check must see it, and not trip over it"


def test_a_simulation_that_is_too_slow_for_a_size_does_not_pass_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_sizes, "_SIMULATION_SECONDS", 0)
    with planted(tmp_path, []) as harness:
        outcome = run_check(harness, CHECKS["size.sequences"])
    assert outcome.skipped.startswith("right with 20 sequences in a step; 300 would take")
