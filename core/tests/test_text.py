import random

import pytest

from engine.text.detokenizer import Detokenizer, detokenizer_for
from engine.text.stops import StopStrings
from engine.text.tokenizer import Tokenizer

from support.models import SMOL, sentencepiece_tokenizer

TEXT = "Naïve café: 日本語のテキスト 🙂👩‍👩‍👧 and  two spaces, a \ufffd inside, the end"


@pytest.fixture(scope="module", params=["bytes", "merged bytes", "sentencepiece"])
def tokenizer(request, tiny_model, tmp_path_factory):
    if request.param == "sentencepiece":
        sentencepiece_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("pieces"))
        return Tokenizer(str(folder))
    return Tokenizer(tiny_model if request.param == "bytes" else SMOL)


@pytest.fixture(params=[Detokenizer, detokenizer_for])
def make(request):
    return request.param


def test_the_pieces_join_to_the_text_wherever_the_prompt_ends(make, tokenizer):
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    for cut in range(1, len(ids)):
        prompt = tokenizer.decode(ids[:cut], skip_special_tokens=True)
        if prompt and not prompt.endswith("\ufffd"):
            detokenizer = make(tokenizer, ids[:cut], skip_special_tokens=True)
            assert prompt + "".join(map(detokenizer.push, ids[cut:])) == TEXT


@pytest.mark.parametrize("prompt", ["a", "a\ufffd"])
@pytest.mark.parametrize("output", ["b", "b\ufffd", "\ufffd\ufffd", "日\ufffd本\ufffd"])
def test_a_real_replacement_character_is_text_like_any_other(make, tokenizer, prompt, output):
    # Behind a line break, since SentencePiece would begin with a space.
    lead = len(tokenizer.encode("\n", add_special_tokens=False))
    ids, cut_short = (tokenizer.encode(f"\n{text}", False)[lead:] for text in (output, "🧿"))
    detokenizer = make(tokenizer, tokenizer.encode(prompt, False), skip_special_tokens=True)
    assert "".join(map(detokenizer.push, ids)) == output
    assert "".join(map(detokenizer.push, cut_short[:-1])) == ""


def test_half_a_character_is_never_shown(make, tokenizer):
    ids = tokenizer.encode("a 🧿", add_special_tokens=False)
    detokenizer = make(tokenizer, ids[:1], skip_special_tokens=True)
    assert "".join(map(detokenizer.push, ids[1:-1])).endswith(" ")


@pytest.mark.parametrize("run", [b"\xc2", b"\x80", b"\xe6", "\ufffd".encode()])
def test_a_long_run_of_invalid_bytes_is_not_decoded_again_and_again(
    make, tokenizer, run, monkeypatch
):
    id_of = {tokenizer.token_bytes(i): i for i in range(300)}
    ids = [id_of[bytes([byte])] for byte in run * 500] + tokenizer.encode("a 日本", False)
    expected = tokenizer.decode([id_of[b"a"], *ids], True)[1:]
    decode, sizes = tokenizer.decode, [0]
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, *a, **k: sizes.append(len(ids)) or decode(ids, *a, **k)
    )
    assert "".join(map(make(tokenizer, [id_of[b"a"]], True).push, ids)) == expected
    assert max(sizes) < 40


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(include):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        end = next((n for n in range(21) if text[:n].endswith(tuple(stops))), None)
        expected = text
        if end is not None:
            stop = max((stop for stop in stops if text[:end].endswith(stop)), key=len)
            expected = text[: end if include else end - len(stop)]

        watcher, shown, at = StopStrings(stops, include), "", 0
        while at < len(text) and not watcher.matched:
            size = rng.randint(1, 4)
            shown, at = shown + watcher.push(text[at : at + size]), at + size
        assert shown + watcher.flush() == expected


def test_escaped_text_reads_the_same_and_has_no_special_token(tokenizer):
    special = min(tokenizer.special_ids)
    typed = f"a {tokenizer.token_text(special)}b" * 2
    ids = tokenizer.encode(tokenizer.with_escapes(tokenizer.escape(typed)), False)
    assert special not in ids and tokenizer.decode(ids, skip_special_tokens=False) == typed
