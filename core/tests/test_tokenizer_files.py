"""Tokenizers in the forms that transformers loads."""

import io
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import transformers
from transformers import AutoTokenizer

from engine import ModelError
from engine._settings import Settings
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.runtime.startup.model_reader import ModelReader

ROOT = Path(__file__).parents[2]
TEXT = "the cat sat on a mat"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def tokenizer_of(folder):
    return ModelReader(Settings(model=str(folder)), {}, lambda: None).tokenizer()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_oldest_transformers_that_is_allowed_is_the_one_that_is_tested():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (floor,) = re.findall(r"transformers>=(\d+\.\d+)", " ".join(dependencies))
    assert f"\ntransformers=={floor}." in (ROOT / "requirements-dev.txt").read_text()


def test_transformers_is_told_the_models_name(folder):
    edit(folder / "config.json", _name_or_path="what/it-was-trained-from")
    assert read_config(Repository(str(folder))).name_or_path == str(folder)


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = tokenizer_of(folder)
    assert tokenizer.decode(tokenizer.encode(TEXT, False), True) == TEXT


def test_mistral_common_is_not_used(folder, monkeypatch):
    """Simulated: transformers is told that it is installed."""
    expected = tokenizer_of(folder).encode(TEXT, True)
    auto = transformers.models.auto.tokenization_auto
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    edit(folder / "config.json", model_type="mistral")
    (folder / "tekken.json").write_text("{}")
    assert tokenizer_of(folder).encode(TEXT, True) == expected


def test_only_a_sentencepiece_file(folder):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=24,
        minloglevel=2,
    )
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    expected = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    for tokenizer in (tokenizer_of(folder), tokenizer_of(folder)):
        assert tokenizer.encode(TEXT, True) == expected
        assert tokenizer.decode(expected, True) == TEXT


def test_a_sentencepiece_file_that_cannot_be_read_is_named(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk")
    with pytest.raises(ModelError, match="SentencePiece's, the file is damaged"):
        tokenizer_of(folder)
