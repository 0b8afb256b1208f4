"""llama.cpp's logprob of each token but the first: `score_llamacpp.py MODEL < passages.json`."""

import json
import os
import sys

import llama_cpp as llama
import numpy as np

passages = json.load(sys.stdin)
longest = max(map(len, passages))
llama.llama_backend_init()
model = llama.llama_model_load_from_file(sys.argv[1].encode(), llama.llama_model_default_params())
vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
params = llama.llama_context_default_params()
params.n_ctx = params.n_batch = longest
params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
context, batch = llama.llama_init_from_model(model, params), llama.llama_batch_init(longest, 0, 1)

scores = []
for ids in passages:
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    batch.n_tokens = len(ids)
    for at, token in enumerate(ids):
        batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    assert llama.llama_decode(context, batch) == 0
    for at, token in enumerate(ids[1:]):
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, at), (vocab_size,))
        top = logits.max()
        scores.append(float(logits[token] - top - np.log(np.exp(logits - top).sum())))
print(json.dumps(scores))
