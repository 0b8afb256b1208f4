"""Tiny GGUF files of Llama. The `formats` session has llama.cpp's own tools write the others."""

from itertools import cycle

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import LlamaConfig, LlamaForCausalLM

from support.models import BOS, CHAT_TEMPLATE, EOS, byte_tokenizer

# Where a block has its float16 factors, and a size for them that gives weights of about 0.1.
_FACTORS = {
    "Q2_K": ((80, 82), 4e-3),
    "Q3_K": ((108,), 2e-3),
    "Q4_K": ((0, 2), 3e-4),
    "Q5_K": ((0, 2), 1.5e-4),
    "Q6_K": ((208,), 6e-5),
    "IQ4_NL": ((0,), 1e-3),
    "IQ4_XS": ((0,), 6e-5),
}
WIDTH, HEAD_SIZE, VOCAB_SIZE = 256, 64, 259


def random_blocks(type_name, shape, seed=0):
    """The `gguf` package cannot quantize to K-quants, but any bytes are valid codes."""
    random, type = np.random.default_rng(seed), Type[type_name]
    if type_name not in _FACTORS:
        return gguf.quantize(random.normal(0, 0.1, shape).astype(np.float32), type)
    raw = random.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, type), np.uint8)
    blocks, (places, size) = raw.reshape(-1, gguf.GGML_QUANT_SIZES[type][1]), _FACTORS[type_name]
    for place in places:
        factors = random.uniform(-size, size, (len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = factors.view(np.uint8)
    return raw


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_llama(path, types=("Q8_0",), edit=lambda writer: None, **options):
    """Its matrices take the types in turn. Returns transformers' model of what they stand for."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2}
    heads = {"q_proj": WIDTH // HEAD_SIZE, "k_proj": 2}
    config = LlamaConfig(
        **sizes,
        vocab_size=VOCAB_SIZE,
        num_attention_heads=heads["q_proj"],
        num_key_value_heads=heads["k_proj"],
    )
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_block_count(2)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_vocabulary(writer)

    model, names = LlamaForCausalLM(config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    types = cycle(types)
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        type = Type[next(types) if tensor.ndim > 1 else "F32"]
        stored = random_blocks(type.name, tensor.shape, seed)
        stored = stored if tensor.ndim > 1 else stored + 1
        tensor.copy_(torch.from_numpy(gguf.dequantize(stored, type)))
        if count := heads.get(name.split(".")[-2]):
            by_halves = stored.reshape(count, 2, HEAD_SIZE // 2, -1)
            stored = by_halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=type)
    edit(writer)
    finish(writer)
    return model


def _add_vocabulary(writer):
    """That of `byte_tokenizer`, and one more token that ends a turn."""
    vocabulary = byte_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get), "<|eot_id|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 3)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)
    writer.add_chat_template(CHAT_TEMPLATE)
