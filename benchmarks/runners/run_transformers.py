"""transformers' `generate` at float32, which suits a CPU with no 16-bit arithmetic."""

import torch
from protocol import MODEL, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

AutoTokenizer.from_pretrained(MODEL)  # Part of anyone's start.
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
    ids = torch.tensor(prompts)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    return out[:, ids.shape[1] :].tolist()


serve(generate)
