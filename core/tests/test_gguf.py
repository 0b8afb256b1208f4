"""GGUF files: alone, split, on the hub, and damaged."""

import logging
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM

from engine import LLM, ConfigError, ModelError, SamplingParams
from engine.models.checkpoints.gguf.header import Header
from engine.models.checkpoints.gguf.repository import gguf_repository
from engine.models.checkpoints.gguf.vocabulary import gguf_tokenizer
from engine.models.checkpoints.repository import Repository

from support.gguf_files import save_llama
from support.hub import OLD
from support.models import BOS, EOS, assert_matches, byte_tokenizer

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=1, prompt_logprobs=1, ignore_eos=True)
MIXED = ("Q6_K", "Q4_K", "Q5_K", "Q8_0", "Q4_0", "F16", "Q4_1", "Q5_0", "Q5_1", "BF16", "IQ4_NL")


def start(model, **settings):
    return LLM(model, platform="cpu", dtype="float32", **settings)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf"
    return path, save_llama(path)


def test_a_file_of_mixed_types_needs_no_other(tmp_path, caplog, monkeypatch):
    def advise(writer):
        writer.add_sampling_temp(0.6)

    reference = save_llama(path := tmp_path / "sha256-0123", MIXED, advise)
    (tmp_path / "config.json").write_text("of another model")
    monkeypatch.setattr(logging.getLogger("engine"), "propagate", True)
    with caplog.at_level(logging.INFO, "engine"), start(path, quantization="gguf") as llm:
        (result,) = llm.generate("Héllo</s>", SCORED)
        (answer,) = llm.chat([{"role": "user", "content": "Hi"}], SCORED)
    assert_matches(reference, result, tolerance=1e-3)
    assert result.prompt_token_ids == byte_tokenizer().encode("Héllo</s>")
    assert answer.prompt == "<s>[user]Hi[assistant]" and answer.prompt_token_ids.count(BOS) == 1
    assert "Dequantized to float32, weights that are stored in 0.8 MiB take 4.4 MiB" in caplog.text
    advice = gguf_repository(Repository(str(path))).read_json("generation_config.json")
    assert advice == {"eos_token_id": [EOS, 258], "temperature": 0.6}


def test_ministral_3_scales_its_queries_and_not_its_rope(tmp_path):
    def as_mistral3(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(128.0)
        writer.add_rope_scaling_orig_ctx_len(4)
        writer.add_rope_scaling_yarn_log_mul(1.0)
        writer.add_attn_temperature_scale(0.5)
        writer.add_string("general.architecture", "mistral3")
        keys = writer.kv_data[0]
        writer.kv_data[0] = {key.replace("llama.", "mistral3."): keys[key] for key in keys}

    llama = save_llama(path := tmp_path / "m.gguf", edit=as_mistral3)
    rope = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 4}
    rope |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
    changes = {"model_type": "ministral3", "rope_parameters": rope, "max_position_embeddings": 512}
    config = AutoConfig.for_model(**llama.config.to_dict() | changes)
    reference = AutoModelForCausalLM.from_config(config)
    reference.load_state_dict(llama.state_dict())
    with start(path) as llm:
        assert_matches(reference, llm.generate("Hello there", SCORED)[0], tolerance=1e-3)


@pytest.mark.parametrize(("stored", "expected"), [(0.878, None), (1.25, 1.25)])
def test_deepseeks_attn_factor_is_not_yarns_attention_factor(tmp_path, stored, expected):
    def stretch(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_yarn_attn_factor(stored)

    save_llama(path := tmp_path / "m.gguf", ["F16"], stretch)
    config = gguf_repository(Repository(str(path))).read_json("config.json")
    assert config["rope_parameters"].get("attention_factor") == expected


def test_tokens_that_a_file_labels_wrongly(tmp_path):
    def mislabel(writer):
        writer.add_token_types([gguf.TokenType.NORMAL] * 259)
        writer.add_pad_token_id(byte_tokenizer().get_vocab()["!"])

    save_llama(path := tmp_path / "m.gguf", ["F16"], mislabel)
    advice = gguf_repository(Repository(str(path))).read_json("generation_config.json")
    assert advice["eos_token_id"] == [EOS, 258]
    tokenizer = gguf_tokenizer(Header(path))
    assert tokenizer.decode(tokenizer.encode("Hi!<|eot_id|>"), skip_special_tokens=True) == "Hi!"


def test_the_choice_among_files_as_they_are_published(tmp_path):
    (folder := tmp_path / "Model-GGUF").mkdir()
    parts = [f"m-q4_k_m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for name in ("config.json", "m-q4_k_m.gguf", *parts, "dflash-m-Q4_K_M.gguf", "m-q8_0.gguf"):
        (folder / name).write_text("{}")
    assert gguf_repository(Repository(f"{folder}:Q4_K_M")).filename == "m-q4_k_m.gguf"
    assert gguf_repository(Repository(f"{folder}:{parts[1]}")).filename == parts[0]
    with pytest.raises(ModelError, match=r"GGUF:Q4_K_M, .*: m-q4_k_m.gguf, m-q8_0.gguf\.$"):
        start(folder)


def test_a_split_file_and_what_it_may_lack(tmp_path):
    reference = save_llama(tmp_path / "m-Q8_0.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    with start(second) as llm:
        assert_matches(reference, llm.generate("Hello", SCORED)[0])
    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is damaged \(it is not part 3"):
        start(f"{tmp_path}:q8_0")
    third.unlink()
    with pytest.raises(ModelError, match=f"lacks {third.name}"):
        start(first)
    with pytest.raises(ModelError, match="is one of 3 parts"):
        start(first.rename(tmp_path / "renamed.gguf"))


def test_another_tokenizer_overrides_one_that_is_not_implemented(tmp_path, tiny_model):
    save_llama(path := tmp_path / "m.gguf", edit=lambda writer: writer.add_tokenizer_pre("wombat"))
    with pytest.raises(ModelError, match=r"pre-tokenizer 'wombat'.*--tokenizer"):
        start(path)
    with start(path, tokenizer=tiny_model) as llm:
        assert llm.generate("Hi", SCORED)[0].prompt_token_ids == byte_tokenizer().encode("Hi")


def test_quantization_must_name_what_the_checkpoint_is(small, tiny_model):
    with pytest.raises(ConfigError, match=r"--quantization awq .* is stored as gguf"):
        start(small[0], quantization="awq")
    with pytest.raises(ConfigError, match="is not stored quantized"):
        start(tiny_model, quantization="gguf")


def test_only_the_named_quantization_is_downloaded(hub, small, tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    reference = save_llama(tmp_path / "parts/m-Q4_K_M.gguf", ["Q4_K"], split_max_tensors=12)
    parts = {f"Q4_K_M/{path.name}": path.read_bytes() for path in (tmp_path / "parts").iterdir()}
    others = ["config.json", "m-UD-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "a-F16.gguf", "b-F16.gguf"]
    hub.commits = {OLD: parts | dict.fromkeys([*others, "m-BF16.gguf"], small[0].read_bytes())}

    def check(name):
        with start(name, download_dir=tmp_path / "cache") as llm:
            assert_matches(reference, llm.generate("Hello", SCORED)[0])
        assert hub.sent == sorted(parts)

    check("some/model:Q4_K_M")
    hub.failure = 403, ""
    check(f"some/model/{min(parts)}")
    hub.failure = None
    for tag, message in [
        ("F16", r"several .*: a-F16.gguf, b-F16.gguf\."),
        ("Q2_K", "no GGUF file"),
    ]:
        with pytest.raises(ModelError, match=message):
            start(f"some/model:{tag}", download_dir=tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check("some/model:q4_k_m")
    with pytest.raises(ModelError, match="Unset HF_HUB_OFFLINE"):
        start("other/model:Q4_K_M", download_dir=tmp_path / "cache")


def test_an_architecture_is_refused_before_the_download(hub, small, tmp_path):
    hub.commits = {OLD: {"m-Q8_0.gguf": small[0].read_bytes().replace(b"llama", b"mamba")}}
    with pytest.raises(ModelError, match="architecture 'mamba', which is not implemented"):
        start("some/model:Q8_0", download_dir=tmp_path)
    assert (hub.previewed, hub.sent) == (["m-Q8_0.gguf"], [])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_block_count(2**32 - 1), "its block_count is 4294967295"),
        (lambda w: w.add_block_count(10_000), "layers and heads do not fit"),
        (lambda w: w.add_block_count(3), "lack model.layers.2"),
        (lambda w: w.add_key_length(2**20), "layers and heads do not fit"),
        (lambda w: w.add_head_count_kv(1), r"attn_k.weight cannot be \[128, 256\]"),
        (lambda w: w.add_head_count_kv([2, 0]), "one attention.head_count_kv for each layer"),
        (lambda w: w.add_string("llama.context_length", "long"), "its context_length is 'long'"),
        (lambda w: w.add_expert_count(8), "expert_used_count is None"),
        (lambda w: w.add_causal_attention(False), "attention.causal = False"),
        (lambda w: w.add_attn_temperature_scale(0.1), "attention.temperature_scale = 0.1"),
        (lambda w: w.add_float32("llama.rope.global.freq_base", 1e6), "rope.global.freq_base"),
        (lambda w: w.add_tensor("blk.0.ffn_up.scale", np.ones(1, "f4")), "scales beside"),
        (lambda w: w.add_type("adapter"), "of the type 'adapter'"),
        (lambda w: w.add_token_merges(["no such"]), "vocabulary .* is damaged"),
        (lambda w: w.add_tensor("ids", np.ones(4, np.int32)), "stores ids as I32"),
        (lambda w: w.add_tensor("blk.0.new", np.ones(4, "f4")), "does not use.*layers.0.new"),
    ],
)
def test_an_inconsistent_file_is_named(tmp_path, edit, message):
    save_llama(tmp_path / "m.gguf", ["F16"], edit)
    with pytest.raises(ModelError, match=message) as raised:
        start(tmp_path / "m.gguf")
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize("keep", [0, 6, 30, 2000, 5500, -40])
def test_a_truncated_file_is_named(small, tmp_path, keep):
    (path := tmp_path / "m.gguf").write_bytes(small[0].read_bytes()[:keep])
    with pytest.raises(ModelError, match=r"m\.gguf is (truncated|not a GGUF file)"):
        start(path)


def test_a_missing_file_is_not_asked_of_the_hub(hub, tmp_path):
    for name in ("m.gguf", f"{tmp_path}/m.gguf"):
        with pytest.raises(ModelError, match="there is no such file"):
            start(name)


def text(content):
    return struct.pack("<Q", len(content)) + content


def listed(item_type, count):
    return text(b"key") + struct.pack("<IIQ", gguf.GGUFValueType.ARRAY, item_type, count)


@pytest.mark.parametrize(
    ("tensors", "keys", "rest"),
    [
        (2**60, 0, b""),
        (0, 2**60, b""),
        (0, 1, struct.pack("<Q", 2**29)),
        (0, 1, listed(gguf.GGUFValueType.UINT8, 2**60)),
        (0, 1, listed(gguf.GGUFValueType.STRING, 2**26)),
        (0, 1, listed(gguf.GGUFValueType.STRING, 2) + struct.pack("<Q", 2**63)),
        (0, 1, listed(gguf.GGUFValueType.ARRAY, 2**20)),
        (1, 0, text(b"w") + struct.pack("<I", 2**22)),
        (1, 0, text(b"w") + struct.pack("<I2QIQ", 2, 2**62, 2**62, 0, 0)),
        (1, 0, text(b"w") + struct.pack("<IQIQ", 1, 32, 0, 2**64 - 8)),
    ],
    ids=range(10),
)
def test_a_header_that_claims_absurd_sizes(tmp_path, tensors, keys, rest):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest)
        file.truncate(1 << 30)  # Zeros, which read as valid keys, items and tensors.
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"m\.gguf is (damaged|truncated)"):
            Header(path).check_complete()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
