"""What each precision costs in perplexity, beside what it gains in speed.

The text is the topics of Python's own manual, which every installation has.
"""

import argparse
import math
import time
from pydoc_data.topics import topics

from workloads import WORKLOADS

from engine import LLM, SamplingParams

MODES = [
    {"dtype": "float32"},
    {"dtype": "float16"},
    {"kv_cache_dtype": "int8"},
    {"quantization": "int8"},
    {"quantization": "int4"},
]
PASSAGES, TOKENS = 8, 384


def perplexity(llm: LLM) -> float:
    longest = sorted(topics.values(), key=len)[-PASSAGES:]
    encoded = (llm.get_tokenizer().encode(text[: 20 * TOKENS])[:TOKENS] for text in longest)
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": ids} for ids in encoded], params, use_tqdm=False)
    scores = [p.logprob for r in results for entry in r.prompt_logprobs[1:] for p in entry.values()]
    return math.exp(-sum(scores) / len(scores))


def single_rate(llm: LLM) -> float:
    workload = WORKLOADS["single"]
    (prompt,) = workload.prompts(0, llm.get_tokenizer())
    params = SamplingParams(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return workload.output_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--platform", default="openvino")
    arguments = parser.parse_args()
    print('| Mode | Perplexity | Against float32 | "single", tokens a second |\n|---|---|---|---|')
    exact = None
    for mode in MODES:
        # Short steps, so that most tokens are read back from the KV cache.
        with LLM(
            arguments.model, platform=arguments.platform, max_num_batched_tokens=64, **mode
        ) as llm:
            value, rate = perplexity(llm), single_rate(llm)
        exact = exact or value
        ((name, setting),) = mode.items()
        flag = f"`--{name.replace('_', '-')} {setting}`"
        print(f"| {flag} | {value:.2f} | {value / exact - 1:+.1%} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()
