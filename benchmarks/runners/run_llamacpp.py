"""A native llama.cpp through its batch API. A shared prefix is computed once, and then copied."""

import os
from functools import cache

import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from protocol import LOOKUP, LOOKUP_NGRAM, LOOKUP_TOKENS, MODEL, THREADS, serve

STEP_TOKENS, SEQUENCES = 2048, 16

llama.llama_backend_init()
model = llama.llama_model_load_from_file(MODEL.encode(), llama.llama_model_default_params())
vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
batch = llama.llama_batch_init(STEP_TOKENS, 0, 1)
lookup = LlamaPromptLookupDecoding(LOOKUP_NGRAM, LOOKUP_TOKENS)
cached_prefix: list[int] = []


@cache
def context_for(unified: bool) -> object:
    """One cache for all sequences shares a prefix uncopied; one for each attends to less."""
    params = llama.llama_context_default_params()
    params.n_ctx = 512 * SEQUENCES
    params.n_batch, params.n_seq_max, params.kv_unified = STEP_TOKENS, SEQUENCES, unified
    params.n_threads = params.n_threads_batch = THREADS
    return llama.llama_init_from_model(model, params)


def step(context: object, chunks: list[tuple[int, int, list[int]]], rows: int) -> list[int]:
    """Run (sequence, start, tokens) chunks. Returns the greedy token of each one's last rows."""
    wanted, batch.n_tokens = [], 0
    for sequence, start, tokens in chunks:
        for offset, token in enumerate(tokens):
            at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
            batch.token[at], batch.pos[at] = token, start + offset
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.logits[at] = offset >= len(tokens) - rows
            wanted += [at] * batch.logits[at]
    assert llama.llama_decode(context, batch) == 0
    logits = (llama.llama_get_logits_ith(context, at) for at in wanted)
    return [int(np.ctypeslib.as_array(row, (vocab_size,)).argmax()) for row in logits]


def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
    shared = len(os.path.commonprefix([prompt[:-1] for prompt in prompts]))
    if len(prompts) == 1 and shared < STEP_TOKENS:
        shared = 0
    context = context_for(shared > 0 or len(prompts) == 1)
    memory = llama.llama_get_memory(context)
    # As llama.cpp's server does, it keeps what the last turn had in common with this one.
    if shared and cached_prefix == prompts[0][:shared]:
        llama.llama_memory_seq_rm(memory, -1, shared, -1)
    else:
        llama.llama_memory_clear(memory, False)
        cached_prefix[:] = prompts[0][:shared]
        for start in range(0, shared, STEP_TOKENS):
            step(context, [(0, start, cached_prefix[start : start + STEP_TOKENS])], rows=1)
    for sequence in range(1, len(prompts) if shared else 0):
        llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
    firsts = step(context, [(s, shared, prompt[shared:]) for s, prompt in enumerate(prompts)], 1)
    texts = [[*prompt, first] for prompt, first in zip(prompts, firsts, strict=True)]
    while len(texts[0]) < len(prompts[0]) + tokens:
        if LOOKUP:
            (text,) = texts
            drafts = lookup(np.array(text, np.intc)).tolist()
            chosen = step(context, [(0, len(text) - 1, [text[-1], *drafts])], 1 + len(drafts))
            text += chosen[: len(os.path.commonprefix([drafts, chosen])) + 1]
            llama.llama_memory_seq_rm(memory, 0, len(text) - 1, -1)
        else:
            chosen = step(context, [(s, len(t) - 1, t[-1:]) for s, t in enumerate(texts)], 1)
            for text, token in zip(texts, chosen, strict=True):
                text.append(token)
    return [text[len(prompt) :][:tokens] for text, prompt in zip(texts, prompts, strict=True)]


serve(generate)
