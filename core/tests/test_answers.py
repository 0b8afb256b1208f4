"""What a client gets for a model's tokens: whole and streamed, for each of two choices."""

import random

import pytest

from support.models import byte_tokenizer, sentencepiece_tokenizer
from support.scripted import Forbidden, Scripted

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
ARGUMENTS = '{"a": "}"}'
BARE = '{"name": "f", "parameters": ' + ARGUMENTS + "}"
CALL = '<tool_call>\n{"name": "f", "arguments": ' + ARGUMENTS + "}\n</tool_call>"


@pytest.fixture(scope="module", params=["spelled", "added", "special"])
def model(request, tmp_path_factory):
    pretrained = byte_tokenizer()
    pretrained.add_tokens(["<|end|>"], special_tokens=True)
    if request.param != "spelled":
        pretrained.add_tokens(TAGS, special_tokens=request.param == "special")
    return Scripted(pretrained, tmp_path_factory.mktemp("tags"))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return Scripted(sentencepiece_tokenizer(), tmp_path_factory.mktemp("pieces"))


def continuing(text):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def test_only_a_continued_text_begins_with_sentencepieces_space(pieces):
    assert pieces.says("so be it")[1] == "so be it"
    assert pieces.says("be it", **continuing("so"))[1] == " be it"
    assert pieces.says("be it", prompt="so")[1] == " be it"
    assert pieces.says("be", guided_regex=" be")[1] == " be"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("prompt", ["ab c", "<s>ab<s>c", " ab", [0, 1, 2, 3], [1, 2], [0]])
def test_each_offset_is_where_its_token_stands(pieces, prompt, echo, stream):
    for parts in pieces.run("de<s>f", stream, prompt=prompt, echo=echo, logprobs=0):
        text = "".join(part["text"] for part in parts)
        tables = [part["logprobs"] for part in parts]
        pairs = [pair for t in tables for pair in zip(t["tokens"], t["text_offset"], strict=True)]
        letters = [(letter, at) for at, letter in enumerate(text) if letter in "abcdef"]
        assert [pair for pair in pairs if pair[0] in "abcdef"] == letters


@pytest.mark.parametrize("route", [{}, {"prompt": "x"}])
@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"stop": "<|end|>"}, "a"),
        ({"stop": "<|end|>", "include_stop_str_in_output": True}, "a<|end|>"),
        ({"stop": "b<|end|>c"}, "a"),
        ({"stop": ["<|end|>x", ""]}, "abcd"),
        ({"stop": "|"}, "abcd"),
        ({"stop": "bc"}, "a"),
        ({"stop": "<|end|>", "min_tokens": 2}, "ab"),
    ],
)
def test_a_stop_string_may_have_a_special_token(model, route, fields, content):
    assert model.says("a<|end|>b<|end|>cd", **route, **fields) == ("", content, [], "stop")


def test_stop_strings_apply_to_the_answer(model):
    script = "<think>The Question: is easy.</think>\n\nFour. Question: more"
    expected = "The Question: is easy.", "Four. ", [], "stop"
    assert model.says(script, stop=["Question:", "\n", "</"]) == expected


@pytest.mark.parametrize("fields", [{}, {"skip_special_tokens": True, "tools": TOOLS}])
def test_think_tags_are_found_whatever_their_tokens(model, fields):
    assert model.says("<think>hm</think>Yes<|end|>", **fields) == ("hm", "Yes", [], "stop")
    assert model.says("hm</think>Yes", reasoning="deepseek_r1", **fields)[:2] == ("hm", "Yes")


def test_a_grammar_begins_after_the_reasoning(model):
    says = model.says("hm</think>yes", reasoning="deepseek_r1", guided_choice=["yes"])
    assert says == ("hm", "yes", [], "stop")
    with pytest.raises(Forbidden):
        model.says("hm</think>no", reasoning="deepseek_r1", guided_choice=["yes"])


def test_reasoning_cannot_end_an_output_that_owes_a_call(model):
    with pytest.raises(Forbidden):
        model.says(f"hm{CALL}", reasoning="deepseek_r1", tools=TOOLS, tool_choice="required")


def test_a_call_ends_reasoning_that_is_never_closed(model):
    thought = "Use <tool_call> now."
    says = model.says(f"<think>{thought}{CALL}", tools=TOOLS)
    assert says == (thought, "", [ARGUMENTS], "tool_calls")
    assert model.says(f"<think>{CALL}?</think>No", tools=TOOLS) == (f"{CALL}?", "No", [], "stop")
    count = len(model.tokenizer.encode(f"<think>{CALL}", False))
    assert model.says(f"<think>{CALL}?", tools=TOOLS, max_tokens=count) == (CALL, "", [], "length")


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(
    ("said", "script", "expected"),
    [
        ("<think>So", " far.</think>Yes", (" far.", "Yes", [])),
        ("<think>So</think>It", " is.", ("", " is.", [])),
        ("It ", "is.", ("", "is.", [])),
        ("<tool_call>", CALL.removeprefix("<tool_call>"), ("", "", [ARGUMENTS])),
        (CALL[:44], CALL[44:], ("", "", [ARGUMENTS])),
        (CALL, "Done.", ("", "Done.", [])),
    ],
)
def test_a_continued_message_sets_the_parsers_state(model, parser, said, script, expected):
    assert model.says(script, reasoning=parser, tools=TOOLS, **continuing(said))[:3] == expected


@pytest.mark.parametrize(
    ("calls", "script", "content", "count"),
    [
        ("hermes", f"Sure.{CALL}Done.", "Sure.\nDone.", 1),
        ("hermes", f"Sure.\n\n{CALL}\n{CALL} Done.", "Sure.\n\nDone.", 2),
        ("hermes", f"{CALL}<tool_call>oops", "<tool_call>oops", 1),
        ("llama3_json", f"Let me see. {BARE}", "Let me see.", 1),
        ("llama3_json", f"A {{ b.\n{BARE}; {BARE}\nDone.", "A { b.\nDone.", 2),
        ("llama3_json", f"So {BARE}<|python_tag|>{BARE}", "So", 2),
        ("llama3_json", f"Write {BARE}, say. {BARE}", f"Write {BARE}, say.", 1),
        ("llama3_json", f'Data: {{"x":\n{BARE}\n}} {BARE}', f'Data: {{"x":\n{BARE}\n}}', 1),
    ],
)
def test_text_around_calls(model, calls, script, content, count):
    says = model.says(script, calls=calls, tools=TOOLS, skip_special_tokens=True)
    assert says == ("", content, [ARGUMENTS] * count, "tool_calls")


@pytest.mark.parametrize("calls", ["hermes", "llama3_json"])
def test_no_text_is_lost_where_nothing_is_a_call(model, calls):
    rng = random.Random(0)
    words = [
        "{",
        "}",
        '"',
        '"name"',
        ": ",
        " ",
        "\n",
        "a",
        ";",
        "<",
        "<tool",
        BARE.replace("f", "g"),
    ]
    for _ in range(25):
        script = "".join(rng.choices(words, k=8))
        assert model.says(script, calls=calls, tools=TOOLS) == ("", script, [], "stop")


@pytest.mark.parametrize(
    ("script", "fields", "finish_reason"),
    [
        (CALL[:47], {}, "length"),
        (CALL + CALL[:47], {}, "length"),
        (CALL, {"stop": '"a"'}, "length"),
        (CALL.replace('"}"}}', "1") + CALL, {}, "length"),
        (CALL.replace('"}"', "oops"), {}, "stop"),
        (CALL.removesuffix("}\n</tool_call>"), {}, "tool_calls"),
    ],
)
def test_only_calls_with_valid_json_finish_as_calls(model, script, fields, finish_reason):
    assert model.says(script, tools=TOOLS, **fields)[3] == finish_reason


@pytest.mark.parametrize(
    ("calls", "call", "joiner"),
    [
        ("hermes", CALL, "\n"),
        ("llama3_json", BARE, "; "),
        ("llama3_json", "<|python_tag|>" + BARE, ";"),
    ],
)
def test_with_a_response_format_the_model_may_call_instead(model, calls, call, joiner):
    schema = {"properties": {"x": {"type": "object"}}, "required": ["x"], "type": "object"}
    fields = {"calls": calls, "tools": TOOLS}
    fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    two, answer = call + joiner + call, f'{{"x": {BARE}}}'
    assert model.says(two, **fields) == ("", "", [ARGUMENTS] * 2, "tool_calls")
    assert model.says(two, parallel_tool_calls=False, **fields)[2] == [ARGUMENTS]
    assert model.says(f"hm</think>{call}", reasoning="deepseek_r1", **fields)[2] == [ARGUMENTS]
    assert model.says(answer, **fields) == ("", answer, [], "stop")
    for wrong in ("Hello", '{"y": 1}', call.replace('"f"', '"g"')):
        with pytest.raises(Forbidden):
            model.says(wrong, **fields)


def test_call_ids_are_nine_letters_or_digits(model):
    choices = model.run(CALL * 2, tools=TOOLS)
    ids = {call["id"] for (whole,) in choices for call in whole["message"]["tool_calls"]}
    assert len(ids) == 4 and all(len(i) == 9 and i.isalnum() for i in ids)


@pytest.mark.parametrize("empty", [False, "", [], {}])
def test_an_empty_value_of_a_newer_field_is_absent_as_in_release_1_0(model, empty):
    fields = dict.fromkeys(["allowed_token_ids", "bad_words", "truncate_prompt_tokens"], empty)
    assert model.start(**fields).requests[0].params == model.start().requests[0].params


def test_a_tools_strict_key_reaches_the_template(model):
    tools = [{"function": {"name": "f", "strict": True}}]
    answer = model.start(tools=tools, chat_template_kwargs={"show_tools": True})
    assert answer.requests[0].output.prompt.endswith('{"name": "f", "strict": true}}]')
