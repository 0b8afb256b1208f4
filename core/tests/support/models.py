"""Tiny random checkpoints, and what transformers makes of a model."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB_SIZE = 256, 257, 260
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    """One token a byte, so that characters span tokens. It adds a BOS, as its template does."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def sentencepiece_tokenizer():
    """As Llama 2's: bytes for what it does not know, and the text's first space is stripped."""
    pieces = ["<s>", "▁", *"abcdefghijklmnopqrstuvwxyz", *(f"<0x{b:02X}>" for b in range(256))]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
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
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def save_tiny_model(folder, model_type="llama", shard_size="1GB", **changes):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | changes))
    with torch.no_grad():
        # Large enough that attention matters, and no bias or norm is left at its neutral value.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.12)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def auto_class(config):
    multimodal = config.get_text_config() is not config
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def load_reference(name, **options):
    return auto_class(AutoConfig.from_pretrained(name)).from_pretrained(
        name, dtype=torch.float32, **options
    )


def assert_matches(reference, result, tolerance=0.01):
    """Each token is transformers' greedy one, and each logprob, the prompt's too, is near its."""
    prompt, output = result.prompt_token_ids, result.outputs[0]
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + output.token_ids])).logits[0].log_softmax(-1)
    assert output.token_ids == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    scored = result.prompt_logprobs[1:] if result.prompt_logprobs else [{}] * (len(prompt) - 1)
    for row, entry in zip(expected[:-1], scored + output.logprobs, strict=True):
        found = [logprob.logprob for logprob in entry.values()]
        assert found == pytest.approx(row[list(entry)].tolist(), abs=tolerance)
