"""Throughput with three LoRA adapters and the base in one batch, against the base alone.

The adapters are random, and change every linear layer. The two engines take turns.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from engine import LLM, LoRARequest, SamplingParams

ADAPTERS = 3


def save_adapters(model: str, folder: Path, rank: int) -> list[LoRARequest]:
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    requests = []
    for number in range(1, ADAPTERS + 1):
        tensors = {}
        for name, layer in layers.named_modules():
            if isinstance(layer, torch.nn.Linear) and name != "lm_head":
                prefix = f"base_model.model.{name}"
                tensors[f"{prefix}.lora_A.weight"] = torch.randn(rank, layer.in_features) / 100
                tensors[f"{prefix}.lora_B.weight"] = torch.randn(layer.out_features, rank) / 100
        (path := folder / str(number)).mkdir()
        save_file(tensors, path / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        (path / "adapter_config.json").write_text(json.dumps(config))
        requests.append(LoRARequest(f"adapter-{number}", number, str(path)))
    return requests


def tokens_per_second(
    llm: LLM, choices: list[LoRARequest | None], arguments: argparse.Namespace, seed: int
) -> float:
    """Output tokens, over the time of prefill and decoding."""
    draw, count = random.Random(seed), arguments.requests
    prompts = [
        {"prompt_token_ids": draw.choices(range(100, 1000), k=arguments.input_len)}
        for _ in range(count)
    ]
    params = SamplingParams(temperature=0, max_tokens=arguments.output_len, ignore_eos=True)
    adapters = [choices[index % len(choices)] for index in range(count)]
    start = time.perf_counter()
    results = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    return sum(len(r.outputs[0].token_ids) for r in results) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--platform", default="native")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("platform", "dtype", "quantization")}
    settings["max_model_len"] = arguments.input_len + arguments.output_len
    lora = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": arguments.rank}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(arguments.model, **settings) as plain,
        LLM(arguments.model, **settings, **lora) as adapted,
    ):
        adapters = save_adapters(arguments.model, Path(folder), arguments.rank)
        engines: dict[str, tuple[LLM, list[LoRARequest | None]]] = {
            "base, without --enable-lora": (plain, [None]),
            "base, with --enable-lora": (adapted, [None]),
            "three adapters and the base": (adapted, [None, *adapters]),
        }
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for turn in range(
            arguments.rounds + 1
        ):  # The first loads the adapters, and is not counted.
            for index, (name, engine) in enumerate(engines.items()):
                rates[name].append(
                    tokens_per_second(*engine, arguments, turn * len(engines) + index)
                )
    base = next(iter(rates.values()))[1:]
    for name, (_, *counted) in rates.items():
        shares = [rate / own for rate, own in zip(counted, base, strict=True)]
        print(
            f"{name:30}{median(counted):8.1f} tokens/s  {median(shares):4.0%} "
            f"({min(shares):.0%} to {max(shares):.0%})"
        )


if __name__ == "__main__":
    main()
