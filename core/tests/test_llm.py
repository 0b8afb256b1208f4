"""The Python interface, on a tiny model."""

import io
import json
import shutil
from dataclasses import fields, is_dataclass, replace
from functools import partial

import psutil
import pytest
from tqdm import tqdm

import engine
from engine import LLM, ConfigError, EngineDeadError, RequestError, SamplingParams

from support.models import BOS, EOS, VOCAB_SIZE

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def complete(llm, params=GREEDY, prompt="Once", **changes):
    return llm.generate(prompt, replace(params, **changes))[0].outputs[0]


def test_a_seed_gives_the_same_tokens_alone_and_in_a_crowd(tiny_llm):
    seeded = SamplingParams(seed=7, max_tokens=24, top_p=0.95, ignore_eos=True)
    alone = complete(tiny_llm, seeded).token_ids
    crowd = tiny_llm.generate(
        ["Twice upon", "Once", "Once", "Once"], [GREEDY, seeded, replace(seeded, seed=8), seeded]
    )
    assert [result.outputs[0].token_ids == alone for result in crowd] == [False, True, False, True]


def test_each_choice_is_its_own(tiny_llm):
    (result,) = tiny_llm.generate("Once", SamplingParams(n=3, seed=1, ignore_eos=True))
    assert [output.index for output in result.outputs] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    assert result.finished


def test_the_end_token_stops_unless_ignored_or_too_early(tiny_llm):
    eager = SamplingParams(logit_bias={EOS: 100}, max_tokens=5)
    output = complete(tiny_llm, eager)
    assert (output.token_ids, output.text, output.finish_reason) == ([EOS], "", "stop")
    assert complete(tiny_llm, eager, ignore_eos=True).token_ids == [EOS] * 5
    assert complete(tiny_llm, eager, min_tokens=3).token_ids.index(EOS) == 3


def test_a_stop_token_holds_with_ignore_eos(tiny_llm):
    tokens = complete(tiny_llm).token_ids
    output = complete(tiny_llm, stop_token_ids=[tokens[4]])
    assert output.token_ids == tokens[: tokens.index(tokens[4]) + 1]
    assert (output.finish_reason, output.stop_reason) == ("stop", tokens[4])


def test_a_stop_string_across_tokens_is_cut_off(tiny_llm):
    letters = dict.fromkeys(tiny_llm.get_tokenizer().convert_tokens_to_ids(list("abcdefgh")), 50)
    params = SamplingParams(seed=3, max_tokens=30, logit_bias=letters)
    text = complete(tiny_llm, params).text
    output = complete(tiny_llm, params, stop=text[10:14])
    assert (output.text, output.stop_reason) == (text[: text.index(text[10:14])], text[10:14])
    assert len(output.token_ids) == len(output.text) + 4


def test_penalties_discourage_repeats(tiny_llm):
    stuck = replace(GREEDY, logit_bias={5: 8}, max_tokens=20)
    usual = complete(tiny_llm, stuck).token_ids.count(5)
    assert complete(tiny_llm, stuck, frequency_penalty=2).token_ids.count(5) < 8 < usual
    assert len(set(complete(tiny_llm, max_tokens=40, repetition_penalty=100).token_ids)) == 40


def test_a_chat_has_one_bos_and_takes_text_parts(tiny_llm):
    plain = [{"role": "user", "content": "Hi"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, second = tiny_llm.chat([plain, parts], GREEDY)
    assert first.prompt == "<s>[user]Hi[assistant]"
    assert first.prompt_token_ids.count(BOS) == 1
    assert first.prompt_token_ids == second.prompt_token_ids


def test_a_chat_template_holds_for_one_call(tiny_llm, tmp_path):
    hi, template = [{"role": "user", "content": "Hi"}], "Q: {{ messages[0].content }}"
    (file := tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig")
    for given in (template, str(file), file):
        assert tiny_llm.chat(hi, GREEDY, chat_template=given)[0].prompt == "Q: Hi"
    for wrong, message in [("missing.jinja", "neither a Jinja"), ("{% if %}", "template refused")]:
        with pytest.raises(RequestError, match=message):
            tiny_llm.chat(hi, GREEDY, chat_template=wrong)
    assert tiny_llm.chat(hi, GREEDY)[0].prompt == "<s>[user]Hi[assistant]"


def test_output_ends_with_the_context(tiny_llm):
    output = complete(tiny_llm, prompt={"prompt_token_ids": [1] * 509})
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ("", {}, "empty"),
        ("x" * 600, {}, "512 tokens.*601 tokens.*--max-model-len"),
        ("\ud800", {}, "Unicode"),
        ({"prompt_token_ids": [VOCAB_SIZE]}, {}, "no token id"),
        ({"prompt_token_ids": [-1]}, {}, "no token id"),
        ({"prompt": "x", "prompt_embeds": []}, {}, "must be text"),
        ("x", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ("x", {"top_k": 0.01}, "top_k must be an integer"),
        ("x", {"temperature": float("nan")}, "temperature"),
        ("x", {"top_p": -0.1}, "top_p"),
        ("x", {"logprobs": 21}, "--max-logprobs"),
        ("x", {"stop": [1]}, "stop"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_is_served(tiny_llm, prompt, changes, message):
    with pytest.raises(RequestError, match=message):
        complete(tiny_llm, prompt=prompt, **changes)
    assert len(complete(tiny_llm, temperature=1, top_k=10**12).token_ids) == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_sleep_mode": True}, "enable_sleep_mode is not implemented"),
        ({"dtype": "int3"}, "--dtype must be one of"),
        ({"max_num_seqs": 0}, "--max-num-seqs must be"),
        ({"max_model_len": 513}, "past the 512 positions"),
        (
            {"kv_cache_memory_bytes": 50_000, "max_model_len": 512},
            "--kv-cache-memory-bytes 270336.*--max-model-len to 80",
        ),
        ({"platform_option": {"device": "GPU"}}, "no option 'device'"),
    ],
)
def test_a_bad_setting_names_its_fix(tiny_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_model, platform="cpu", **settings)


def test_generation_config_gives_defaults_and_every_end_id(tiny_model, tiny_llm, tmp_path):
    tokens = complete(tiny_llm).token_ids
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    advice = {"eos_token_id": [EOS, tokens[3]], "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(advice))
    with LLM(folder, platform="cpu") as llm:
        llm.get_default_sampling_params().top_k = 50
        assert llm.get_default_sampling_params() == SamplingParams(top_k=1)
        assert llm.generate("Once")[0].outputs[0].token_ids == tokens[: tokens.index(tokens[3]) + 1]


def test_dummy_weights_and_no_tokenizer_need_only_a_config(tiny_model, tmp_path):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    with LLM(tmp_path, platform="cpu", load_format="dummy", skip_tokenizer_init=True) as llm:
        output = complete(llm, prompt={"prompt_token_ids": [1, 2]}, logprobs=0)
        assert (len(output.token_ids), output.text) == (12, "")
        assert -100 < output.cumulative_logprob < 0
        with pytest.raises(RequestError, match="--skip-tokenizer-init"):
            complete(llm)


def test_a_closed_engine_refuses_work(tiny_model):
    with LLM(tiny_model, platform="cpu") as llm:
        pass
    with pytest.raises(EngineDeadError, match="closed"):
        complete(llm)


def test_a_worker_process_gives_the_same_tokens_and_its_death_is_an_error(tiny_model, tiny_llm):
    others = set(psutil.Process().children())
    with LLM(tiny_model, platform="cpu", distributed_executor_backend="mp") as llm:
        assert complete(llm).token_ids == complete(tiny_llm).token_ids
        (worker,) = set(psutil.Process().children()) - others
        worker.kill()
        with pytest.raises(EngineDeadError, match="killed by signal 9"):
            complete(llm)


def test_what_a_user_does_with_the_tokenizer_changes_no_prompt(tiny_llm):
    tiny_llm.get_tokenizer()("x", truncation=True, max_length=8)
    assert len(tiny_llm.generate("x" * 30, GREEDY)[0].prompt_token_ids) == 31


def test_habits_from_vllm(tiny_llm):
    params = SamplingParams(seed=-1, ignore_eos=True, detokenize=False)
    first, second = tiny_llm.generate(["a", {"prompt": "a", "prompt_token_ids": None}], params)
    assert int(second.request_id) == int(first.request_id) + 1
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
    assert first.outputs[0].text == ""


def test_choices_share_one_scoring_of_the_prompt(tiny_llm):
    one, three = (
        tiny_llm.generate("x" * 300, replace(GREEDY, prompt_logprobs=0, n=n))[0] for n in (1, 3)
    )
    assert [entry and [*entry] for entry in three.prompt_logprobs] == [
        entry and [*entry] for entry in one.prompt_logprobs
    ]


def test_the_public_classes_have_only_the_methods_that_are_promised():
    methods = {"LLM": {"chat", "close", "generate", "get_default_sampling_params", "get_tokenizer"}}
    methods["LLM"] |= {"classify", "embed", "score"}
    methods |= {"EmbeddingOutput": {"hidden_size"}, "ClassificationOutput": {"num_classes"}}
    streaming = {
        "abort",
        "check_health",
        "from_engine_args",
        "generate",
        "get_tokenizer",
        "shutdown",
    }
    methods |= {"AsyncLLM": streaming, "AsyncLLMEngine": streaming}
    methods |= {"RequestOutputKind": {"CUMULATIVE", "DELTA", "FINAL_ONLY"}}
    methods |= {"CompletionOutput": {"finished"}, "RequestOutput": {"finished"}}
    for name in engine.__all__:
        kind = getattr(engine, name)
        data = {item.name for item in fields(kind)} if is_dataclass(kind) else set()
        public = {key for key in vars(kind) if not key.startswith("_")}
        assert public - data == methods.get(name, set()), name


def test_a_choice_says_whether_it_has_finished(tiny_llm):
    assert complete(tiny_llm).finished() is True
    assert engine.CompletionOutput(index=0).finished() is False


def test_use_tqdm_may_be_positional_and_may_make_the_bar(tiny_llm, capsys):
    hi, shown = [{"role": "user", "content": "Hi"}], io.StringIO()
    tiny_llm.chat(hi, GREEDY, False)
    tiny_llm.chat(hi, GREEDY)  # The usual bar is only for a terminal.
    tiny_llm.chat([hi, hi], GREEDY, partial(tqdm, file=shown))
    assert "2/2" in shown.getvalue() and not capsys.readouterr().err


@pytest.mark.parametrize("salt", [0, b"x", ["x"]])
def test_a_cache_salt_must_be_text(tiny_llm, salt):
    with pytest.raises(RequestError, match="cache_salt must be a string"):
        tiny_llm.generate({"prompt": "Once", "cache_salt": salt}, GREEDY)


def test_a_top_p_of_zero_is_greedy_and_an_empty_stop_is_none(tiny_llm):
    asked = [{"temperature": 0}, {"top_p": 0, "stop": ""}, {"top_p": 0.0, "stop": ["", "never"]}]
    results = tiny_llm.generate(["x"] * 3, [SamplingParams(**fields) for fields in asked])
    assert results[0].outputs == results[1].outputs == results[2].outputs
