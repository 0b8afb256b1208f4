"""`allowed_token_ids`, `bad_words`, `truncate_prompt_tokens` and `priority`."""

import io
import json
import random
from queue import SimpleQueue

import numpy as np
import pytest

from engine import LLM, RequestError, SamplingParams
from engine.cli.batch import BatchRun
from engine.text.token_filter import TokenFilter, bad_word_tokens
from engine.text.tokenizer import Tokenizer
from engine.text.truncation import last_tokens

from support.models import BOS, EOS, byte_tokenizer, sentencepiece_tokenizer
from support.plugins import install_frozen_numpy
from support.scripted import Scripted

BYTES = Tokenizer.wrapping(byte_tokenizer())
A, B, C = BYTES.encode("abc", False)


def texts(llm, **fields):
    params = SamplingParams(**{"n": 4, "seed": 0, "max_tokens": 24, "temperature": 9} | fields)
    return [output.text for output in llm.generate("a", params, use_tqdm=False)[0].outputs]


def assert_filters_hold(llm):
    free = texts(llm, allowed_token_ids=[A, B, C])
    assert set("".join(free)) == set("abc") and {len(text) for text in free} == {24}
    assert "bab" in " ".join(free)
    filtered = " ".join(texts(llm, allowed_token_ids=[A, B, C], bad_words=["c", " bab"]))
    assert not any(word in filtered for word in ("c", "bab")) and "baab" in filtered


def test_only_allowed_tokens_and_no_bad_word_are_generated(tiny_llm):
    assert_filters_hold(tiny_llm)


def test_a_plugin_for_1_0_with_its_own_sampler_filters_too(tiny_model, plugin_folder, monkeypatch):
    install_frozen_numpy(plugin_folder, monkeypatch)
    with LLM(tiny_model, platform="frozen-numpy") as llm:
        assert_filters_hold(llm)


def test_a_grammar_and_the_filters_hold_together(tiny_llm):
    fields = {"allowed_token_ids": [A, B, EOS], "bad_words": ["aa", "bb"]}
    said = texts(tiny_llm, structured_outputs={"regex": "[ac][a-c]{4}"}, **fields)
    assert said == ["ababa"] * 4


@pytest.mark.parametrize("seed", range(5))
def test_a_token_is_banned_just_if_it_completes_a_bad_word(seed):
    rng, ids = random.Random(seed), [0, 31, 32, 63]
    words = [rng.choices(ids, k=rng.randint(2, 4)) for _ in range(30)] + [[5], [0, 99]]
    token_filter = TokenFilter(70, None, words)
    for _ in range(50):
        output = rng.choices(ids, k=rng.randint(0, 5))
        mask = token_filter.allowed(output, None, set())
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        assert allowed == [t for t in range(70) if all([*output, t][-len(w) :] != w for w in words)]


def test_a_bad_word_counts_with_a_space_before_it_and_without():
    spellings = bad_word_tokens(BYTES, ["  ab", "\n"])
    assert [BYTES.decode(tokens, False) for tokens in spellings] == ["ab", " ab", "\n"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [260]}, "allowed_token_ids has 260"),
        ({"allowed_token_ids": [[1]]}, "allowed_token_ids has"),
        ({"allowed_token_ids": 5}, "must be a list"),
        ({"allowed_token_ids": [1] * 500_001}, "limit of 500000"),
        ({"allowed_token_ids": [A], "bad_words": ["a"]}, "No token is allowed after 0"),
        ({"allowed_token_ids": [A], "bad_words": ["aaaa"]}, "No token is allowed after 3"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "No token is allowed after 0"),
        ({"bad_words": ["ab"], "structured_outputs": {"regex": "ab"}}, "allowed after 1"),
        ({"bad_words": "word"}, "must be a list"),
        ({"bad_words": [""]}, "text of 1 to 256"),
        ({"bad_words": ["a"] * 1025}, "limit of 1024"),
        ({"bad_words": ["a" * 256] * 1024}, "limit of 16384 tokens"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
        ({"truncate_prompt_tokens": -2}, "at least 1"),
        ({"truncate_prompt_tokens": 513}, "more than the context of 512"),
    ],
)
def test_what_cannot_be_done_gets_its_cause(tiny_llm, fields, message):
    with pytest.raises(RequestError, match=message):
        texts(tiny_llm, **fields)


@pytest.mark.parametrize(
    ("prompt", "fields", "text", "token_ids"),
    [
        ("aabc", {"truncate_prompt_tokens": 3}, "bc", [BOS, B, C]),
        ("abc", {"truncate_prompt_tokens": 1}, "c", [C]),
        ("abc", {"truncate_prompt_tokens": 4}, "abc", [BOS, A, B, C]),
        ([BOS, A, B, C], {"truncate_prompt_tokens": 2}, None, [B, C]),
        ([A] * 600, {"truncate_prompt_tokens": -1, "max_tokens": 500}, None, [A] * 12),
        ([A] * 600, {"truncate_prompt_tokens": -1, "max_tokens": None}, None, [A] * 511),
        ([A] * 600, {"truncate_prompt_tokens": -1, "max_tokens": 512}, None, [A] * 511),
    ],
)
def test_truncation_keeps_the_end_and_the_bos(tiny_llm, prompt, fields, text, token_ids):
    output = tiny_llm._engine.intake.request(prompt, SamplingParams(**fields)).output
    assert (output.prompt, output.prompt_token_ids) == (text, token_ids)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_only_the_end_of_a_long_text_is_tokenized_and_it_keeps_its_escapes(make, monkeypatch):
    tokenizer, sizes = Tokenizer.wrapping(make()), []
    text = tokenizer.with_escapes(("<s>" + tokenizer.escape("ab <s> é ")) * 5000)
    whole, encode = tokenizer.encode(text, False), tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, add: sizes.append(len(t)) or encode(t, add))
    for count in (1, 7, 100):
        assert last_tokens(tokenizer, text, count, False)[1] == whole[-count:]
    assert max(sizes) < 1000


@pytest.mark.parametrize("route", [{"prompt": "cab"}, {}], ids=["completions", "chat"])
def test_the_routes_pass_the_fields_on(tmp_path, route, caplog):
    server = Scripted(byte_tokenizer(), tmp_path)
    fields = {"allowed_token_ids": [A, B], "bad_words": ["a"], "truncate_prompt_tokens": 2}
    # Release 1.0 took these.
    for _ in range(2):
        (request,) = server.start(**route, priority="high", allowed_token_ids=[]).requests
        assert (request.choices[0].sequence.priority, request.params.allowed_token_ids) == (0, None)
    assert caplog.text.count("--scheduling-policy priority") == 1

    server._intake._uses_priority = True
    (request,) = server.start(**route, **fields, priority=-3).requests
    sequence = request.choices[0].sequence
    assert (sequence.priority, sequence.prompt_len) == (-3, 2)
    assert np.flatnonzero(np.unpackbits(sequence.allowed.view(np.uint8), bitorder="little")) == [B]
    with pytest.raises(RequestError, match="priority must be an integer"):
        server.start(**route, priority="high")


def test_priority_orders_python_calls_and_batch_files(tiny_model, monkeypatch):
    with LLM(tiny_model, platform="cpu", scheduling_policy="priority", max_num_seqs=1) as llm:
        scheduler, added = llm._engine.loop.scheduler, SimpleQueue()
        add = scheduler.add
        monkeypatch.setattr(scheduler, "add", lambda sequence: added.put(sequence) or add(sequence))
        llm.generate(["a", "b", "c"], SamplingParams(max_tokens=2), priority=[1, -1, 0])
        a, b, c = (added.get_nowait().scheduled_at for _ in range(3))
        assert b < c < a

        line = {"prompt": "abc", "priority": 7, "truncate_prompt_tokens": 2, "max_tokens": 3}
        line |= {"allowed_token_ids": [A, B], "bad_words": ["a"]}
        BatchRun(llm._engine, {}, out := io.StringIO()).run([(1, json.dumps(line))], 1)
    result = json.loads(out.getvalue())
    assert (result["prompt"], result["text"], added.get_nowait().priority) == ("c", "bbb", 7)
