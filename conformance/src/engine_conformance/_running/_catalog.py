"""Every check of the running tiers, in the order in which they run."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from engine_conformance._running import _check_extras as extras
from engine_conformance._running import _check_features as features
from engine_conformance._running import _check_generation as generation
from engine_conformance._running import _check_memory as memory
from engine_conformance._running import _check_paging as paging
from engine_conformance._running import _check_pairs as pairs
from engine_conformance._running import _check_sampling as sampling
from engine_conformance._running import _check_settings as settings
from engine_conformance._running import _check_sizes as sizes
from engine_conformance._running import _check_values as values
from engine_conformance._running import _check_vocabulary as vocabulary
from engine_conformance._running import _check_worker as worker
from engine_conformance._running._bench import Bench
from engine_conformance._running._parts import PARTS

_ATTEND, _WHOLE = "attention.attend", "platform.create_worker"


class Check(NamedTuple):
    id: str
    description: str
    run: Callable[[Bench], None]
    blamed: str
    """The role and method that a finding points at, unless it knows better."""
    fix: str
    gate: bool = False
    """No later check can run if this one fails."""
    whole_engine: bool = False
    """It starts the engine, so its process must not hold the device or a rank's environment."""

    @property
    def refusable(self) -> bool:
        """Whether `Unsupported` makes it a skip. What every platform must do, none may refuse."""
        of_parts = self.id in PARTS and self.id != "worker.logits"
        return of_parts or self.id.startswith(("feature.", "setting.", "size."))


def _op(name: str, description: str) -> Check:
    id, method = f"ops.{name}", name.replace("-", "_")
    fix = f"Compute what `Ops.{method}` describes, and leave its arguments unchanged."
    return _parts(id, description, f"ops.{method}", fix)


def _shape(name: str, description: str, fix: str) -> Check:
    fix = f"{fix} If the device cannot, raise Unsupported in `capabilities`."
    return _parts(f"attention.{name}", description, _ATTEND, fix)


def _parts(id: str, description: str, blamed: str, fix: str) -> Check:
    return Check(id, description, partial(worker.parts_are_right, check=id), blamed, fix)


def _field(name: str, description: str, run: Callable[[Bench], None]) -> Check:
    fix = "Honour this field of `Sampling` for each row, or use `engine.sdk.Sampler`."
    return Check(f"sampling.{name}", description, run, "sampler.sample", fix)


def _feature(
    name: str, description: str, blamed: str, fix: str, module: ModuleType = features
) -> Check:
    run = getattr(module, name.replace("-", "_"))
    fix = f"{fix} Or drop Feature.{run.__name__.upper()}."
    return Check(f"feature.{name}", description, run, blamed, fix)


def _recurrent(name: str, description: str) -> Check:
    fix = (
        f"Compute what `Recur.{name.replace('-', '_')}` describes. Begin with zeros where "
        "`past_lens` is 0, else with `read_slots`, and write only to `write_slots`."
    )
    return _feature(name, description, "worker.forward", fix)


def _values(name: str, description: str, blamed: str) -> Check:
    fix = "Compute squares, sums and exponentials in float32, and in forms that cannot overflow."
    return Check(
        f"values.{name}", description, partial(values.in_each_dtype, kind=name), blamed, fix
    )


def _size(
    name: str, description: str, run: Callable[[Bench], None], blamed: str = _ATTEND
) -> Check:
    fix = (
        "Look for a type, a tile or a buffer that is too small for this size. "
        "If the device cannot take it, raise Unsupported in `capabilities`."
    )
    return Check(f"size.{name}", description, run, blamed, fix)


def _pairs(
    name: str, description: str, run: Callable[[Bench], None], blamed: str = _ATTEND
) -> Check:
    fix = "Each is right alone, so look for a branch that handles one and leaves out the other."
    return Check(f"pairs.{name}", description, run, blamed, fix)


_ALL = (
    Check(
        "platform.capabilities",
        "the platform loads, and its probe and capabilities hold valid values",
        worker.capabilities,
        "platform.capabilities",
        "Return what the docstrings of `Probe`, `Capabilities` and `Bucket` describe.",
        gate=True,
    ),
    Check(
        "platform.shapes",
        "the platform takes heads of 128, any hidden size and any size of vocabulary",
        worker.takes_usual_shapes,
        "platform.capabilities",
        "Return a `Capabilities`, or raise Unsupported.",
    ),
    Check(
        "worker.runs",
        "a worker loads, allocates and steps, and returns the contract's types",
        worker.runs,
        "worker.load",
        "Make each method of `Worker` return what its docstring describes.",
        gate=True,
    ),
    Check(
        "worker.close",
        "`close` may be called twice, before `load`, and after a failed one",
        worker.closes,
        "worker.close",
        "Release only what is held, and forget it afterwards.",
    ),
    Check(
        "worker.logits",
        "a table's rows come back as logprobs, which is how all other checks see a result",
        worker.gives_logits,
        "ops.linear",
        "Look at `constant`, `take_rows`, `matrix`, `linear`, `add` and the logprobs of `sample`.",
    ),
    _shape("causal", "a token sees itself and all before it", "Mask just the later positions."),
    _shape("grouped-heads", "6 heads on 2 KV heads", "Read KV head `h // (heads // kv_heads)`."),
    *(
        _shape(f"head-size-{size}", f"heads of {size} channels", "Handle this head size.")
        for size in (32, 64, 80, 128)
    ),
    _shape("scale", "a scale that is not the usual one", "Use `LayerSpec.scale`."),
    _shape("window", "a sliding window", "See `window` tokens, the query's own among them."),
    _shape("softcap", "capped scores", "Cap the scores after scaling and before masking."),
    _op("embedding", "`embedding`"),
    _op("linear", "`linear`, with a bias"),
    _op("rms-norm", "`rms_norm`, of rows and of heads"),
    _op("add-rms-norm", "`add_rms_norm`, `add` and `scale`"),
    _op("layer-norm", "`layer_norm`"),
    _op("rope", "`rope`, on all of a head and on half"),
    _op("activation", "`activation`, of each kind"),
    _op("gated-activation", "`gated_activation`, of each kind"),
    _op("softcap", "`softcap`"),
    Check(
        "feature.experts",
        "`experts`, renormalized and not, also inside graphs",
        worker.experts,
        "ops.experts",
        "Compute what `ExpertOps.experts` describes, or drop Feature.EXPERTS.",
    ),
    _parts(
        "feature.torch-modules",
        "a model runs torch code of its own between ops",
        _WHOLE,
        "Give models torch tensors, or drop Feature.TORCH_MODULES.",
    ),
    Check(
        "attention.batched",
        "sequences in one batch, prompts among decodes, each get the result they would alone",
        paging.batched,
        _ATTEND,
        "Take each sequence's tokens, length and blocks from its own row of the batch.",
    ),
    Check(
        "attention.chunked",
        "a prompt of full length, in uneven chunks and scattered blocks, equals the whole",
        paging.chunked,
        _ATTEND,
        "Attend to `past_lens` cached tokens as well, finding each through `block_tables`.",
    ),
    Check(
        "attention.shared-prefix",
        "sequences that share cached blocks run beside one that has none",
        paging.shared_prefix,
        _ATTEND,
        "Keep no state between steps but the cache: a batch is complete in itself.",
    ),
    Check(
        "attention.rejected-drafts",
        "tokens that are taken back leave no trace once others have their positions",
        paging.rejected_drafts,
        _ATTEND,
        "Overwrite a slot that is written again, or declare `speculation=False`.",
    ),
    Check(
        "compiler.buckets",
        "each declared bucket is right when it is full",
        paging.buckets,
        "compiler.compile",
        "Make all that varies between batches an input of the compiled function.",
    ),
    Check(
        "feature.overlap",
        "a step takes its tokens from the one before, whose result stays valid",
        paging.overlap,
        "worker.forward",
        "Fill in `Batch.carried_rows` from the last `sample`, or drop Feature.OVERLAP.",
    ),
    Check(
        "compiler.warm-up",
        "nothing is compiled or traced after `allocate`",
        paging.stays_warm,
        "compiler.compile",
        "Declare a bucket for each shape, and compile them all in `allocate`.",
    ),
    Check(
        "attention.isolation",
        "a sequence and its padding write to no other sequence's block",
        paging.isolation,
        _ATTEND,
        "Write only the slots of `engine.sdk.token_slots`; padding goes to SCRATCH_BLOCK.",
    ),
    Check(
        "attention.stale",
        "NaN in free blocks, the scratch block and a block's tail reaches no result",
        paging.stale,
        _ATTEND,
        "Do not read past a sequence's end, or replace what is read: 0 times NaN is NaN.",
    ),
    _feature(
        "primitives",
        "each primitive, on rows and heads, with each kind of operand and extreme values",
        "ops.binary",
        "Compute what `PrimitiveOps` describes for the named part.",
    ),
    _feature(
        "routed-experts",
        "up to 512 experts, with biases, unused ones that overflow, and a token that is NaN",
        "ops.dispatch",
        "Compute what `RoutedExpertOps` describes.",
    ),
    _feature(
        "latent-attention",
        "keys of 576 channels whose first 512 are the values, and `head_linear`",
        _ATTEND,
        "Take values from the first `latent_size` channels of the keys, and follow `LatentOps`.",
    ),
    _feature(
        "attention-sinks",
        "sinks from -100 to 100, also with a window and with capped scores",
        "attention.attend_with_sinks",
        "Add each head's sink to its softmax once, neither scaled nor capped.",
    ),
    _feature(
        "cache-groups",
        "each group has its own blocks, and NaN in a freed window reaches no result",
        _ATTEND,
        "Give a layer its group's table, and read no block before its window: 0 times NaN is NaN.",
    ),
    _feature(
        "rope-positions",
        "rope positions past 65,535 reach the model, and change nothing else",
        "worker.forward",
        "Pass `Batch.rope_positions` on, or the positions where it is None.",
    ),
    _recurrent("causal-conv", "convolutions in chunks, from stale, shared and moved slots"),
    _recurrent("gated-delta-rule", "the delta rule likewise, with slow and sudden decay"),
    _recurrent("selective-scan", "the selective scan likewise, with small and large steps"),
    Check(
        "feature.packed",
        "each declared format is read packed, and is right in products, embeddings and experts",
        features.packed,
        "ops.matrix",
        "Decode `Weight.packed` as `PackedValues` describes, or narrow `Capabilities.packed`.",
    ),
    _feature(
        "pooling",
        "`read_outputs` gives the wanted rows in float32, which outlast later steps",
        "worker.read_outputs",
        "Return a copy of the rows at `logit_rows`, without padding, each `output_size` wide.",
        extras,
    ),
    _feature(
        "bidirectional-attention",
        "whole sequences and spans among text, beside a causal layer, also with a window",
        _ATTEND,
        "In a `bidirectional` layer alone, let a token see the positions before its "
        "`attention_ends`. A window limits only how far back it sees.",
        extras,
    ),
    _feature(
        "input-embeddings",
        "each step's embeddings reach their tokens, and all other tokens get zeros",
        "worker.forward",
        "Begin each step with zeros, and put `input_embeddings` at `embedding_rows`.",
        extras,
    ),
    _feature(
        "lora",
        "adapters of several ranks beside the base in one batch, and slots that are loaded again",
        "ops.add_lora",
        "Give each token its sequence's slot, let `load_lora` replace all that a slot holds, and "
        "keep other slots out of a row: 0 times NaN is NaN.",
        extras,
    ),
    _field("greedy", "temperature 0 takes the largest logit", sampling.greedy),
    _field("temperature", "draws follow each row's temperature", sampling.temperature),
    _field("top-k", "just the k likeliest tokens are drawn", sampling.top_k),
    _field("top-p", "just the nucleus is drawn, after top-k", sampling.top_p),
    _field("min-p", "just the tokens above min-p are drawn, after temperature", sampling.min_p),
    _field("seeds", "a draw depends on its seed, and not on its row or step", sampling.seeds),
    _field("forced-ids", "a forced token is chosen", sampling.forced),
    _field("logprobs", "logprobs and ranks are those of the raw logits", sampling.logprobs),
    _field("repetition-penalty", "on both signs, before bias", sampling.repetition_penalty),
    _field("bias", "a bias is added, also minus infinity", sampling.bias),
    _field("masks", "only allowed tokens are chosen", sampling.masks),
    _field("boundaries", "the least and the largest value of each field", sampling.boundaries),
    Check(
        "sampling.nan",
        "`StepResult.finite` tells logits that are NaN, whose token is still in the vocabulary",
        sampling.nan,
        "sampler.sample",
        "Fill in `StepResult.finite` as it is described, or leave it None.",
    ),
    Check(
        "weights.stored-dtypes",
        "weights may be stored in bfloat16 or float16, may be transposed, and are left unchanged",
        worker.stored_dtypes,
        "ops.constant",
        "Convert what `Weight.read` returns into a copy of your own, or use `Weight.read_numpy`.",
    ),
    Check(
        "setting.dtypes",
        "every op and shape of attention, in each dtype but the default",
        worker.other_dtypes,
        _WHOLE,
        "Mend the named part in this dtype, or drop the dtype from `Capabilities.dtypes`.",
    ),
    Check(
        "setting.enforce-eager",
        "`enforce_eager` gives the right result, unless it is refused",
        worker.eager,
        "platform.create_compiler",
        "Run without graphs, or raise Unsupported in `capabilities`.",
    ),
    Check(
        "setting.quantization",
        "each declared quantization is near the reference in each dtype, and does round",
        settings.quantizations,
        "ops.matrix",
        "Apply `Config.quantization` in `Ops.matrix`, or do not declare it.",
    ),
    Check(
        "setting.kv-cache-dtype",
        "each declared KV cache dtype is near the reference in each dtype, and does round",
        settings.kv_cache_dtypes,
        "attention.allocate",
        "Store the cache as `Config.kv_cache_dtype` says, or do not declare it.",
    ),
    _values("norms", "norms of huge, tiny and zero rows, with eps down to 1e-12", "ops.rms_norm"),
    _values(
        "activations",
        "huge inputs of activations, `softcap`, `linear` and routers",
        "ops.activation",
    ),
    _values("scores", "attention scores from -20,480 to 20,480", _ATTEND),
    Check(
        "values.logits",
        "logits near -250 and near 200",
        vocabulary.extreme_logits,
        "sampler.sample",
        "Subtract a row's largest logit before `exp`, and drop a token with minus infinity.",
    ),
    _size(
        "token-ids",
        "ids up to 262,207, in and out of a tied embedding",
        vocabulary.token_ids,
        "worker.forward",
    ),
    _size(
        "top-k",
        "top-k and nuclei of up to 150,000 tokens",
        vocabulary.large_samples,
        "sampler.sample",
    ),
    _size("sequences", "up to 1,024 sequences, rows and slots in a step", sizes.sequences),
    _size(
        "step-tokens",
        "up to 8,192 tokens in a step, 2,100 of them from one prompt",
        sizes.step_tokens,
    ),
    _size("context", "positions and contexts up to 131,072", sizes.context),
    _size("window", "windows of 261 and 66,001 tokens, in such contexts", sizes.windows),
    _size("block-numbers", "66,000 blocks, or a quarter of a device's memory", sizes.block_numbers),
    _size("heads", "up to 128 heads, and 71 on one KV head", sizes.heads),
    _size("head-size", "heads of 96, 192, 256 and 512 channels", sizes.head_sizes),
    _size("width", "hidden sizes up to 18,432, and an MLP of 53,248", sizes.widths, "ops.rms_norm"),
    _size(
        "experts", "`experts` with 1 of 16, 8 of 128 and 10 of 512", sizes.experts, "ops.experts"
    ),
    _pairs(
        "layers",
        "each pair of grouped heads, window, softcap, scale, head size and sinks",
        pairs.layer_options,
    ),
    _pairs(
        "features",
        "all declared features at once, with shared blocks, drafts and NaN",
        pairs.features,
        "worker.forward",
    ),
    _pairs(
        "settings",
        "such batches in each dtype and KV cache dtype, and without graphs",
        pairs.settings,
    ),
    _pairs(
        "sampling",
        "each pair of the fields of `Sampling` in one row",
        sampling.pairs,
        "sampler.sample",
    ),
    Check(
        "memory.cache-size",
        "`allocate` takes no more bytes than `load` declared for blocks and slots",
        memory.cache_size,
        "attention.block_bytes",
        "Count all that `allocate` makes: keys and values in their dtype, scales and padding.",
    ),
    Check(
        "memory.estimate",
        "the platform's estimate of a block and a slot is not above what `load` declares",
        memory.estimate,
        "platform.refine_memory_estimate",
        "Count as the worker does. Core refuses a model by this estimate.",
    ),
    Check(
        "memory.leak",
        "the worker's arrays do not grow from step to step",
        memory.no_leak,
        _ATTEND,
        "Keep nothing of a step but the cache and the last logits.",
    ),
    Check(
        "compiler.cache",
        "results stay right when weights, dtype, layers, limits or options change between starts",
        settings.compile_cache,
        "compiler.compile",
        "Keep artifacts only in the `cache_dir` that `engine.sdk.compile_cache_dir` gives.",
    ),
    Check(
        "worker.patches",
        "core's modules and classes are unchanged after a run",
        worker.unpatched,
        _WHOLE,
        "Subclass the sdk's class and pass your own object, in place of changing core's.",
    ),
    Check(
        "generation.offline",
        "`LLM` gives the reference's tokens and logprobs, and takes boundary values",
        generation.offline,
        _WHOLE,
        "Mend the other findings first; then run `LLM` on this platform beside `cpu`.",
        whole_engine=True,
    ),
    Check(
        "generation.http",
        "so does `engine serve`, with the worker in its own process",
        generation.http,
        _WHOLE,
        "Make the worker start in a new process, from its `WorkerConfig` alone.",
        whole_engine=True,
    ),
    Check(
        "feature.tensor-parallel",
        "two ranks give the reference's tokens and logprobs, as one does",
        generation.tensor_parallel,
        _WHOLE,
        "Join the ranks and implement `ParallelOps`, or drop Feature.TENSOR_PARALLEL.",
        whole_engine=True,
    ),
)
CHECKS = {check.id: check for check in _ALL}
