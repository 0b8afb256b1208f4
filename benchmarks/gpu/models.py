"""The shapes of real models, and the engine running them on random weights."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from measuring import Benchmark
from transformers import AutoConfig, PretrainedConfig

from engine import LLM, SamplingParams

Generate = Callable[..., int]
"""From prompts, the tokens of each output and any sampling parameters, to the tokens it made."""


class Sizes(NamedTuple):
    name: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    experts: int = 0
    top_k: int = 1

    def config(self) -> PretrainedConfig:
        family: dict[str, Any] = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        if self.experts:
            family = {
                "model_type": "qwen3_moe",
                "architectures": ["Qwen3MoeForCausalLM"],
                "num_experts": self.experts,
                "num_experts_per_tok": self.top_k,
                "moe_intermediate_size": self.mlp,
                "norm_topk_prob": True,
            }
        return AutoConfig.for_model(
            **family,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            vocab_size=self.vocab,
            max_position_embeddings=4096,
        )

    @property
    def active_weights(self) -> int:
        """Those that one token is multiplied by, without the head's."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * self.mlp * self.top_k + self.experts)

    @property
    def bytes_read(self) -> int:
        """Of the matrices that one request's decode step reads, at 16 bits."""
        return 2 * (self.active_weights + self.hidden * self.vocab)

    def prefill_flops(self, length: int) -> int:
        """For each token of such a prompt, which attends to half of it on average."""
        return 2 * (self.active_weights + self.layers * self.heads * self.head_size * length)


LLAMA_1B = Sizes("1B", 16, 2048, 8192, 32, 8, 64, 128256)
LLAMA_8B = Sizes("8B", 32, 4096, 14336, 32, 8, 128, 128256)
QWEN_30B_A3B = Sizes("30B-A3B", 48, 2048, 768, 32, 4, 128, 151936, experts=128, top_k=8)
TOY = Sizes("toy", 1, 64, 64, 2, 1, 32, 128)
TOY_EXPERTS = TOY._replace(name="toy with experts", experts=4, top_k=2)


class Timer:
    """Tokens a second, for prompts and outputs of `length` tokens."""

    def __init__(self, benchmark: Benchmark, sizes: Sizes, generate: Generate) -> None:
        self._benchmark, self._sizes, self._generate = benchmark, sizes, generate
        self._seeds = itertools.count()
        self.length = 4 if benchmark.simulate else 128

    def decoding(self, requests: int, **sampling: Any) -> float:
        """Without the time of the prefill."""
        whole, prefill = (
            self._seconds(requests, self.length, n, sampling) for n in (self.length, 1)
        )
        return requests * (self.length - 1) / (whole - prefill)

    def output(self, requests: int) -> float:
        return requests * self.length / self._seconds(requests, self.length, self.length, {})

    def prefill(self, requests: int, length: int) -> float:
        return requests * length / self._seconds(requests, length, 1, {})

    def _seconds(self, requests: int, length: int, tokens: int, sampling: dict[str, Any]) -> float:
        def run() -> None:
            # New prompts each time, so that no prefix is cached, and the same for each engine.
            generator = torch.Generator().manual_seed(next(self._seeds))
            prompts = torch.randint(3, self._sizes.vocab, (requests, length), generator=generator)
            assert self._generate(prompts, tokens, **sampling) == requests * tokens

        if not self._benchmark.simulate:
            run()
        return self._benchmark.seconds(run)


@contextmanager
def engine(benchmark: Benchmark, sizes: Sizes, **settings: Any) -> Iterator[Timer]:
    # Its worker is another process, which needs all of the GPU's memory.
    torch.cuda.empty_cache()
    settings |= {
        "platform": benchmark.platform,
        "simulate": benchmark.simulate,
        "dtype": "bfloat16",
    }
    with tempfile.TemporaryDirectory() as folder:
        sizes.config().save_pretrained(folder)
        # A simulated graph only reruns its step.
        settings |= {"enforce_eager": benchmark.simulate, "skip_tokenizer_init": True}
        with LLM(folder, load_format="dummy", **settings) as llm:

            def generate(prompts: torch.Tensor, tokens: int, **sampling: Any) -> int:
                sampling = {"temperature": 0, **sampling}
                params = SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling)
                listed = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
                results = llm.generate(listed, params, use_tqdm=False)
                return sum(len(result.outputs[0].token_ids) for result in results)

            yield Timer(benchmark, sizes, generate)
