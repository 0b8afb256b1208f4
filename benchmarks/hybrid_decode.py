"""Recurrent layers and experts on `native` at 8 bits, against the limit of memory bandwidth.

The models have random weights, so nothing is downloaded. Their first start packs 2.6 GB.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from limits import Machine

from engine import LLM, SamplingParams

ROUNDS, PROMPT_TOKENS, DECODED_TOKENS = 5, 128, 96
# The sizes of Qwen3.5-0.8B.
DENSE = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# The experts of Qwen3.5-35B-A3B at half the width, and a quarter as many.
SPARSE = DENSE | {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "vocab_size": 131072,
    "num_hidden_layers": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def weights_read(config: dict[str, Any]) -> int:
    """For one token: the matrices, without their scales, and neither state nor KV cache."""
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    delta_net = 2 * keys + 3 * values + 2 * config["linear_num_value_heads"]
    # Queries, their gates and the output; keys and values.
    heads = 3 * config["num_attention_heads"] + 2 * config["num_key_value_heads"]
    mlp = 3 * config["intermediate_size"]
    if "num_experts" in config:
        routed = config["num_experts_per_tok"] * config["moe_intermediate_size"]
        mlp = 3 * (routed + config["shared_expert_intermediate_size"]) + config["num_experts"] + 1
    layers = config["num_hidden_layers"]
    full = layers // config["full_attention_interval"]
    mixers = full * heads * config["head_dim"] + (layers - full) * delta_net
    return config["hidden_size"] * (mixers + layers * mlp + config["vocab_size"])


def start(config: dict[str, Any], folder: str) -> LLM:
    Path(folder, "config.json").write_text(json.dumps(config))
    return LLM(
        folder,
        platform="native",
        quantization="int8",
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=2048,
    )


def seconds(llm: LLM, output_tokens: int, draw: random.Random) -> float:
    """The prompt is new each time. Sampled tokens vary, and so do their experts."""
    prompt = {"prompt_token_ids": draw.choices(range(100_000), k=PROMPT_TOKENS)}
    params = SamplingParams(temperature=1, seed=0, max_tokens=output_tokens, ignore_eos=True)
    begin = time.perf_counter()
    llm.generate(prompt, params, use_tqdm=False)
    return time.perf_counter() - begin


def main() -> None:
    print(
        "| Model | Weights a token | Prefill | Decode | GB/s | Of the limit |\n" + "|---" * 6 + "|"
    )
    for name, config in {"Qwen3.5-0.8B's shape": DENSE, "8 of 64 experts": SPARSE}.items():
        size, draw, rounds = weights_read(config), random.Random(0), []
        with tempfile.TemporaryDirectory() as folder, start(config, folder) as llm:
            seconds(llm, 8, draw)
            for _ in range(ROUNDS):
                bandwidth = Machine().bytes_per_second
                prefill = seconds(llm, 1, draw)
                rate = DECODED_TOKENS / (seconds(llm, 1 + DECODED_TOKENS, draw) - prefill)
                rounds.append((PROMPT_TOKENS / prefill, rate, bandwidth, rate * size / bandwidth))
        prefill, rate, bandwidth, share = map(median, zip(*rounds, strict=True))
        shares = [share for *_, share in rounds]
        print(
            f"| {name} | {size / 1e6:.0f}M | {prefill:.0f} | {rate:.1f} | {bandwidth / 1e9:.1f} "
            f"| {share:.0%} ({min(shares):.0%} to {max(shares):.0%}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
