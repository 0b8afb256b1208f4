import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from engine.text.detokenizer import Detokenizer
from engine.text.stops import StopStrings
from engine.text.tokenizer import Tokenizer

from support.models import SMOL

TEXT = "Naïve café: 日本語のテキスト 🙂👩‍👩‍👧 and  two spaces, a \ufffd inside, the end"


def sentencepiece_like(folder):
    """As Llama 2's: bytes for what it does not know, and the text's first space is stripped."""
    pieces = ["<s>", "▁", *"abcdefghijklmnopqrstuvwxyz", *(f"<0x{b:02X}>" for b in range(256))]
    backend = Backend(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["bytes", "merged bytes", "sentencepiece"])
def tokenizer(request, tiny_model, tmp_path_factory):
    if request.param == "sentencepiece":
        return Tokenizer(sentencepiece_like(tmp_path_factory.mktemp("pieces")))
    return Tokenizer(tiny_model if request.param == "bytes" else SMOL)


def test_the_pieces_join_to_the_text_wherever_the_prompt_ends(tokenizer):
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    for cut in range(1, len(ids)):
        prompt = tokenizer.decode(ids[:cut], skip_special_tokens=True)
        if prompt and not prompt.endswith("\ufffd"):
            detokenizer = Detokenizer(tokenizer, ids[:cut], skip_special_tokens=True)
            assert prompt + "".join(map(detokenizer.push, ids[cut:])) == TEXT


@pytest.mark.parametrize("prompt", ["a", "a\ufffd"])
@pytest.mark.parametrize("output", ["b", "b\ufffd", "\ufffd\ufffd", "日\ufffd本\ufffd"])
def test_a_real_replacement_character_is_text_like_any_other(tokenizer, prompt, output):
    # Behind a line break, since SentencePiece would begin with a space.
    lead = len(tokenizer.encode("\n", add_special_tokens=False))
    ids, cut_short = (tokenizer.encode(f"\n{text}", False)[lead:] for text in (output, "🧿"))
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt, False), skip_special_tokens=True)
    assert "".join(map(detokenizer.push, ids)) == output
    assert "".join(map(detokenizer.push, cut_short[:-1])) == ""


def test_half_a_character_is_never_shown(tokenizer):
    ids = tokenizer.encode("a 🧿", add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, ids[:1], skip_special_tokens=True)
    assert "".join(map(detokenizer.push, ids[1:-1])).endswith(" ")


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
