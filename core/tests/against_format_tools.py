"""Checkpoints that each format's own tools wrote. `./dev formats` runs this."""

import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from engine import LLM, SamplingParams
from engine.models.checkpoints.gguf.header import Header
from engine.models.checkpoints.gguf.vocabulary import gguf_tokenizer

from format_tools import llama_cpp, safetensors_formats
from format_tools.originals import ORIGINALS, TOKEN_IDS
from support.models import SMOL
from support.plugins import install_frozen_numpy

WRITTEN = Path(os.environ["FORMAT_TOOLS_OUTPUT"])
PLATFORMS = ["cpu", "native", "openvino"]
RECORDED = [
    *safetensors_formats.CASES,
    *(f"llama-{type}.gguf" for type in llama_cpp.TYPES),
    "split/llama-00001-of-00003.gguf",
    "gpt_oss-MXFP4.gguf",
]
VARIED_TEXT = (
    "It's 12345.678 o'clock,  I'LL  say\tso!\r\n\n\n  def f(x):\n        return x ** 2  # 1,000\n"
    "Ünïcödé é 日本語のテキスト Привет مرحبا 👩‍👩‍👧 "
    "²³ ٣٤   42  7 <|im_start|>user<|im_end|> <repo_name> "
)


def logprobs(name, **settings):
    """At each position of `TOKEN_IDS` but the last, those of the whole vocabulary."""
    limits = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    settings = {"dtype": "float32", "skip_tokenizer_init": True, "max_logprobs": 258} | settings
    with LLM(WRITTEN / name, **limits, **settings) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=258)
        (result,) = llm.generate({"prompt_token_ids": TOKEN_IDS}, params)
    return torch.tensor(
        [[row[i].logprob for i in range(258)] for row in result.prompt_logprobs[1:]]
    )


def assert_near(found, expected):
    print(f"Largest difference: {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def assert_as_recorded(name, **settings):
    assert_near(logprobs(name, **settings), torch.load(WRITTEN / f"{name}.pt")[:-1])


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", RECORDED)
def test_a_format_gives_its_tools_logprobs(name, platform):
    assert_as_recorded(name, platform=platform)


@pytest.mark.parametrize("name", [*ORIGINALS, *(f"{name}-fused" for name in llama_cpp.FUSED)])
def test_a_converted_family_is_its_original(name):
    assert_as_recorded(f"{name}-F32.gguf", platform="cpu")


@pytest.mark.parametrize("family", [name for name in ORIGINALS if name != "llama"])
def test_a_family_in_k_quants_is_what_llama_cpp_dequantizes_it_to(family):
    expected = logprobs(f"{family}-Q4_K_M.gguf.dequantized", platform="cpu")
    for platform in PLATFORMS:
        assert_near(logprobs(f"{family}-Q4_K_M.gguf", platform=platform), expected)


def test_on_a_simulated_accelerator():
    assert_as_recorded("awq", platform="ascend", simulate=True, quantization="awq")


def test_on_a_plugin_for_1_0(tmp_path, monkeypatch):
    install_frozen_numpy(tmp_path, monkeypatch)
    assert_as_recorded("llama-Q4_K_M.gguf", platform="frozen-numpy")


@pytest.mark.parametrize("name", ["llama-Q4_K_M.gguf", "gptq-desc_act"])
def test_over_two_ranks(name):
    assert_as_recorded(name, platform="cpu", tensor_parallel_size=2)


def test_smollm2_chats_from_its_file_alone():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    original = AutoTokenizer.from_pretrained(SMOL)
    for _ in ("from the file", "from the start cache"):
        with LLM(WRITTEN / "alone/smol.gguf", platform="native", max_model_len=128) as llm:
            (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=60))
            tokenizer = llm.get_tokenizer()
        assert "Paris" in result.outputs[0].text and result.outputs[0].finish_reason == "stop"
        prompt = original.apply_chat_template(question, add_generation_prompt=True)
        assert result.prompt_token_ids == prompt["input_ids"]
        published = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
        for text in (VARIED_TEXT, Path(shutil.__file__).read_text()):
            assert tokenizer.encode(text) == published.encode(text).ids
            assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35"])
def test_a_vocabulary_tokenizes_as_its_original(name):
    """llama.cpp keeps these vocabularies, with texts and the ids that the originals gave."""
    path = WRITTEN / "vocabularies" / f"ggml-vocab-{name}.gguf"
    tokenizer = gguf_tokenizer(Header(path))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(tokenizer) == len(Header(path).get("tokenizer.ggml.tokens"))
    for text, line in zip(texts, lines, strict=True):
        # There the ids are llama.cpp's. We follow transformers, which normalizes Qwen's text, and
        # puts no second space before Llama 2's.
        if unicodedata.is_normalized("NFC", text) and not (name == "llama-spm" and text[:1] == " "):
            ids = tokenizer.encode(text, add_special_tokens=False)
            assert ids == list(map(int, line.split())), text
