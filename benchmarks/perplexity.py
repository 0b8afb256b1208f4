"""What each precision costs in perplexity.

The text is the topics of Python's own manual, which every installation has.
"""

import argparse
import json
import math
import subprocess
from pydoc_data.topics import topics
from statistics import mean

from engines import GGUF_TYPES, RUNNERS, prepared
from transformers import AutoTokenizer

from engine import LLM, SamplingParams
from engine.contract import Unsupported

MODES = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8-cache": {"kv_cache_dtype": "int8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
# float32 always runs, since the others are measured against it.
OPTIONAL_MODES = [*list(MODES)[1:], "llama.cpp"]
PASSAGES, TOKENS = 16, 384


def passages_for(model: str) -> list[list[int]]:
    tokenizer, longest = AutoTokenizer.from_pretrained(model), sorted(topics.values(), key=len)
    return [tokenizer.encode(text[: 20 * TOKENS])[:TOKENS] for text in longest[-PASSAGES:]]


def engine_scores(llm: LLM, passages: list[list[int]]) -> list[float]:
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": ids} for ids in passages], params, use_tqdm=False)
    return [p.logprob for r in results for entry in r.prompt_logprobs[1:] for p in entry.values()]


def llamacpp_scores(model: str, bits: int | str, passages: list[list[int]]) -> list[float]:
    python, _, path = prepared("llama.cpp", model, bits)
    command = [python, RUNNERS / "score_llamacpp.py", path]
    text = json.dumps(passages)
    run = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    return json.loads(run.stdout)


def compare_on_gguf(model: str, platform: str, kinds: list[str], passages: list[list[int]]) -> None:
    print(f"| File | {platform} | llama.cpp | Difference |\n|---|---|---|---|")
    for kind in kinds:
        path = prepared(platform, model, kind)[2]
        with LLM(path, tokenizer=model, platform=platform, max_model_len=TOKENS) as llm:
            ours = math.exp(-mean(engine_scores(llm, passages)))
        theirs = math.exp(-mean(llamacpp_scores(model, kind, passages)))
        print(f"| {kind} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--platform", default="native")
    parser.add_argument("--gguf", nargs="+", choices=GGUF_TYPES, help="the same file as llama.cpp")
    parser.add_argument("--passages", type=int, default=PASSAGES)
    parser.add_argument("--modes", nargs="+", choices=OPTIONAL_MODES, default=OPTIONAL_MODES)
    arguments = parser.parse_args()
    passages, values = passages_for(arguments.model)[-arguments.passages :], []
    if arguments.gguf:
        compare_on_gguf(arguments.model, arguments.platform, arguments.gguf, passages)
        return

    def report(mode: str, scores: list[float]) -> None:
        values.append(math.exp(-mean(scores)))
        print(f"| {mode} | {values[-1]:.3f} | {values[-1] / values[0] - 1:+.1%} |", flush=True)

    print("| Mode | Perplexity | Against float32 |\n|---|---|---|")
    # Short steps, so that most tokens are read back from the KV cache.
    settings = {"platform": arguments.platform, "max_num_batched_tokens": 64}
    for mode in (MODES[name] for name in ("float32", *arguments.modes) if name in MODES):
        ((name, value),) = mode.items()
        flag = f"`--{name.replace('_', '-')} {value}`"
        try:
            with LLM(arguments.model, max_model_len=TOKENS, **settings, **mode) as llm:
                report(flag, engine_scores(llm, passages))
        except Unsupported:
            print(f"| {flag} | not offered | |")
    if "llama.cpp" in arguments.modes:
        report("llama.cpp, Q4_0", llamacpp_scores(arguments.model, 4, passages))


if __name__ == "__main__":
    main()
