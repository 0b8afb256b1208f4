"""The key under which a compiled artifact is kept."""

import hashlib
from pathlib import Path

from engine.contract import Bucket, Compiler, ModelSource, WorkerConfig


def compile_cache_dir(
    config: WorkerConfig,
    model: ModelSource,
    compiler: Compiler,
    *,
    bucket: Bucket | None = None,
    num_blocks: int | None = None,
) -> Path:
    """The `cache_dir` for `Compiler.compile`: it changes with whatever can change the artifact.

    Leave `num_blocks` out only if the artifact takes a cache of any size.
    """
    key = (
        type(compiler).__module__,
        compiler.fingerprint(),
        model.fingerprint,
        model.spec.layers,
        (config.dtype, config.quantization, config.kv_cache_dtype),
        config.max_model_len,
        config.simulate,
        (config.rank, config.world_size),
        sorted(config.options.items()),
        config.capabilities.block_size,
        bucket,
        num_blocks,
    )
    return config.cache_dir / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
