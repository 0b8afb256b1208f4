"""How compare.py talks to a runner: a line of JSON each way for each turn.

A runner is started as `python RUNNER MODEL BITS LOOKUP`, in the environment of its engine.
"""

import json
import os
import sys
import time
from collections.abc import Callable

THREADS = len(os.sched_getaffinity(0))
CACHE_GIB = 1
LOOKUP_TOKENS, LOOKUP_NGRAM = 12, 3
MODEL, LOOKUP = sys.argv[1], sys.argv[3] == "True"
# None if MODEL is a GGUF file that is to be run as it is.
BITS = int(sys.argv[2]) if sys.argv[2].isdigit() else None

Generate = Callable[[list[list[int]], int], list[list[int]]]

# Whatever a library prints goes to stderr.
_answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def serve(generate: Generate) -> None:
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        start = time.perf_counter()
        outputs = generate(prompts, tokens)
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "outputs": outputs}), file=_answers, flush=True)
