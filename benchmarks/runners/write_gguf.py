"""Writes a Llama checkpoint for llama.cpp, with no vocabulary: `write_gguf.py FOLDER BITS FILE`.

BITS may also name one of llama.cpp's quantizations.
"""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp as llama
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file

folder, bits, target = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
quantization = {"32": None, "16": None, "8": "Q8_0", "4": "Q4_0"}.get(bits, bits)
config = json.loads((folder / "config.json").read_text())
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

unquantized = f"{target}.f16" if quantization else target
writer = gguf.GGUFWriter(unquantized, "llama")
writer.add_tokenizer_model("none")
writer.add_vocab_size(config["vocab_size"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, stored in load_file(folder / "model.safetensors").items():
    values = stored.astype(np.float32)
    if count := heads.get(name.split(".")[-2]):
        # llama.cpp rotates neighbouring channels, and transformers those half a head apart.
        values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    theirs = names.get_name(name, try_suffixes=(".weight",))
    writer.add_tensor(theirs, values if values.ndim == 1 or bits == "32" else values.astype("f2"))

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

if quantization:
    # By llama.cpp's own quantizer, which gives the head more bits than the rest.
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    assert llama.llama_model_quantize(unquantized.encode(), target.encode(), params) == 0
    Path(unquantized).unlink()
