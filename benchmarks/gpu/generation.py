"""The engine on random weights, beside transformers' batched `generate`."""

import itertools
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
from measuring import Bench
from transformers import AutoModelForCausalLM, LlamaConfig

from engine import LLM, SamplingParams

Generate = Callable[[torch.Tensor, int], int]


class Sizes(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocab: int
    wanted_bandwidth: float | None = None

    def config(self) -> LlamaConfig:
        return LlamaConfig(
            architectures=["LlamaForCausalLM"],
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            vocab_size=self.vocab,
            max_position_embeddings=2048,
        )

    @property
    def bytes_read(self) -> int:
        """Of the matrices that one decode step reads whole, at 16 bits."""
        kv = self.hidden // self.heads * self.kv_heads
        return (
            2 * self.hidden * (self.layers * (2 * self.hidden + 2 * kv + 3 * self.mlp) + self.vocab)
        )


MODELS = {
    "1B": Sizes(16, 2048, 8192, 32, 8, 128256),
    "8B": Sizes(32, 4096, 14336, 32, 8, 128256, wanted_bandwidth=0.7),
}
TOY_MODELS = {"toy": Sizes(1, 64, 96, 2, 1, 256, wanted_bandwidth=0.7)}
WANTED_RATIO = 3


def report_generation(bench: Bench) -> None:
    models, requests, length = (TOY_MODELS, 2, 4) if bench.simulate else (MODELS, 64, 128)
    print(f"\nOutput tokens a second, for prompts and outputs of {length} tokens:\n")
    print("| Model | Requests | engine | transformers | Ratio |\n|---|---|---|---|---|")
    for name, sizes in models.items():
        # One side at a time, so that each has all of the GPU's memory.
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            sizes.config().save_pretrained(folder)
            ours = _engine_rates(bench, folder, sizes, requests, length)
        theirs = _transformers_rates(bench, sizes, requests, length)
        for label, mine, other in zip(("1, decode only", requests), ours, theirs, strict=True):
            print(
                f"| {name} | {label} | {mine:.1f} | {other:.1f} | {mine / other:.2f} |", flush=True
            )
        if sizes.wanted_bandwidth:
            share = ours[0] * sizes.bytes_read / bench.bandwidth
            bench.target(
                f"Share of bandwidth, {name} decoding alone", share, sizes.wanted_bandwidth
            )
        ratio = ours[1] / theirs[1]
        bench.target(f"Times transformers, {name} at {requests} requests", ratio, WANTED_RATIO)


def _rates(
    bench: Bench, generate: Generate, sizes: Sizes, requests: int, length: int
) -> tuple[float, float]:
    """Of one request without its prefill, and of all requests with theirs."""
    seeds = itertools.count()

    def seconds(count: int, tokens: int) -> float:
        def run() -> None:
            # New prompts each time, so that no prefix is cached, and the same on both sides.
            generator = torch.Generator().manual_seed(next(seeds))
            prompts = torch.randint(3, sizes.vocab, (count, length), generator=generator)
            assert generate(prompts, tokens) == count * tokens

        run()
        return bench.seconds(run)

    alone = (length - 1) / (seconds(1, length) - seconds(1, 1))
    return alone, requests * length / seconds(requests, length)


def _engine_rates(
    bench: Bench, folder: str, sizes: Sizes, requests: int, length: int
) -> tuple[float, float]:
    where = {"platform": bench.platform, "simulate": bench.simulate}
    with LLM(
        folder, **where, dtype="bfloat16", load_format="dummy", skip_tokenizer_init=True
    ) as llm:

        def generate(prompts: torch.Tensor, tokens: int) -> int:
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            listed = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
            results = llm.generate(listed, params, use_tqdm=False)
            return sum(len(result.outputs[0].token_ids) for result in results)

        return _rates(bench, generate, sizes, requests, length)


def _transformers_rates(
    bench: Bench, sizes: Sizes, requests: int, length: int
) -> tuple[float, float]:
    with bench.device:
        model = AutoModelForCausalLM.from_config(sizes.config(), dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None

    def generate(prompts: torch.Tensor, tokens: int) -> int:
        ids = prompts.to(bench.device)
        mask = torch.ones_like(ids)
        out = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=tokens).cpu()
        return out.numel() - ids.numel()

    return _rates(bench, generate, sizes, requests, length)
