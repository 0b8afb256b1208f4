"""The memory that `Sampler` needs. It is apart from the sampler so that it loads no torch."""

from engine.contract import WorkerConfig


def sampler_bytes(config: WorkerConfig) -> int:
    """The device memory that `TorchWorker` reserves for sampling its largest step. Since 1.1.

    A platform that uses it adds this to `MemoryEstimate.working_bytes`.
    """
    width = config.model.output_size or config.model.vocab_size
    return float32_copies(config) * config.max_logit_rows * width * 4


def float32_copies(config: WorkerConfig) -> int:
    """Of the logits: adjusted logits, masks, weights and logprobs. Pooled rows are copied once."""
    return 1 if config.model.output_size else 6
