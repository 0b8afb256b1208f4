"""A side of embedding.py: `python run_embedder.py RESULT MODEL SIDE [PRECISION]`.

For each line of texts it saves their vectors as RESULT, and answers with the seconds.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]


def peer(model: str) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    loaded = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": "float32"})
    return lambda texts, batch_size: loaded.encode(texts, batch_size=batch_size)


def engine(model: str, platform: str, precision: str) -> Embed:
    from engine import LLM

    setting = "quantization" if precision.startswith("int") else "dtype"
    llm = LLM(model, platform=platform, **{setting: precision})

    def embed(texts: list[str], _: int) -> Any:
        results = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return [result.outputs.embedding for result in results]

    return embed


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints goes to stderr.
    result, model, side, *precision = sys.argv[1:]
    embed = engine(model, side, *precision) if precision else peer(model)
    for line in sys.stdin:
        texts, batch_size = json.loads(line)
        start = time.perf_counter()
        vectors = embed(texts, batch_size)
        seconds = time.perf_counter() - start
        np.save(result, np.asarray(vectors, np.float32))
        print(seconds, file=answers, flush=True)


if __name__ == "__main__":
    main()
