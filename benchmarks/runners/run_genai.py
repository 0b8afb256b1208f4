"""OpenVINO GenAI's continuous batching, with its prefix cache on and a 16-bit KV cache."""

import numpy as np
import openvino as ov
import openvino_genai as genai
from protocol import CACHE_GIB, LOOKUP, LOOKUP_NGRAM, LOOKUP_TOKENS, MODEL, serve

scheduler = genai.SchedulerConfig()
scheduler.cache_size = CACHE_GIB
scheduler.enable_prefix_caching = True
# Its own default step of 256 tokens is kept: requests of one step do not share a prefix.
properties = {"KV_CACHE_PRECISION": "f16", **({"prompt_lookup": True} if LOOKUP else {})}
pipeline = genai.ContinuousBatchingPipeline(MODEL, scheduler, "CPU", properties)


def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
    config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
    if LOOKUP:
        config.num_assistant_tokens, config.max_ngram_size = LOOKUP_TOKENS, LOOKUP_NGRAM
    inputs = [ov.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    return [r.m_generation_ids[0] for r in pipeline.generate(inputs, [config] * len(prompts))]


serve(generate)
