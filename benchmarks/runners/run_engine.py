"""This engine, on the platform that ENGINE_PLATFORM names."""

import os

from protocol import BITS, CACHE_GIB, LOOKUP, LOOKUP_NGRAM, LOOKUP_TOKENS, MODEL, serve

from engine import LLM, SamplingParams

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": LOOKUP_TOKENS,
    "prompt_lookup_max": LOOKUP_NGRAM,
}
# The GGUF files have no vocabulary.
TOKENIZER = os.environ["TOKENIZER"]
llm = LLM(
    MODEL,
    tokenizer=None if BITS else TOKENIZER,
    dtype=os.environ["DTYPE"],
    quantization=f"int{BITS}" if BITS in (8, 4) else None,
    # The cache holds 8,192 tokens of the small models, and not of the 1.7B.
    max_model_len=4096 if "1.7B" in TOKENIZER else None,
    kv_cache_memory_bytes=CACHE_GIB << 30,
    speculative_config=NGRAM if LOOKUP else None,
)


def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results]


serve(generate)
