"""The key under which a compiled artifact is kept."""

import hashlib
from functools import cache
from pathlib import Path

import importlib_metadata

from engine.contract import Bucket, CachePlan, Compiler, ModelSource, WorkerConfig


def compile_cache_dir(
    config: WorkerConfig,
    model: ModelSource,
    compiler: Compiler,
    *,
    bucket: Bucket | None = None,
    num_blocks: int | None = None,
    plan: CachePlan | None = None,
) -> Path:
    """The `cache_dir` for `Compiler.compile`: it changes with whatever can change the artifact.

    Leave `num_blocks` out only if the artifact takes a cache of any size. With cache groups or
    slots of state, give the whole `plan` instead (since 1.1).
    """
    key = (
        importlib_metadata.version("core"),
        _code_digest(),
        type(compiler).__module__,
        compiler.fingerprint(),
        model.fingerprint,
        (model.spec.layers, model.spec.states, sorted(model.spec.requires)),
        (model.spec.output_size, model.spec.input_size, model.spec.lora),
        (config.dtype, config.quantization, config.kv_cache_dtype),
        config.max_model_len,
        config.simulate,
        (config.rank, config.world_size),
        sorted(config.options.items()),
        config.capabilities.block_size,
        bucket,
        num_blocks,
        plan,
    )
    return config.cache_dir / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """The sdk's ops and step function are compiled too, and change between two releases."""
    sdk = Path(__file__).parent
    paths = sorted([*sdk.glob("*.py"), *sdk.with_name("contract").glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
