"""GGUF files, by llama.cpp's converter and its quantizer."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from format_tools.originals import ORIGINALS, original, record
from support.models import SMOL, load_reference

TYPES = (
    *("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"),
)
FUSED = {"llama": "fuse_qkv", "qwen3_5_moe_text": "fuse_gate_up_exps"}


def write_all(output, source):
    # The converter needs the `gguf` package that comes with it.
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    (work := output / "work").mkdir()

    for model_type in ORIGINALS:
        folder, whole = work / model_type, output / f"{model_type}-F32.gguf"
        record(original(folder, model_type), whole)
        convert(folder, whole, "ALL_F32")
        if model_type != "llama":
            # The tests compare it with the file that llama.cpp makes by dequantizing it.
            mixed = quantize(whole, output / f"{model_type}-Q4_K_M.gguf", "Q4_K_M")
            quantize(mixed, f"{mixed}.dequantized", "F32")
    for model_type, option in FUSED.items():
        fused = output / f"{model_type}-fused-F32.gguf"
        convert(work / model_type, fused, "ALL_F32", **{option: True})
        shutil.copy(output / f"{model_type}-F32.gguf.pt", f"{fused}.pt")
    # From MXFP4, which the converter only repacks.
    convert(output / "mxfp4", output / "gpt_oss-MXFP4.gguf", "ALL_F32")
    shutil.copy(output / "mxfp4.pt", output / "gpt_oss-MXFP4.gguf.pt")

    for type in TYPES:
        path = quantize(output / "llama-F32.gguf", output / f"llama-{type}.gguf", type)
        record(_as_llama(quantize(path, work / "dequantized.gguf", "F32"), work / "llama"), path)
    parts = output / "split" / "llama"
    parts.parent.mkdir()
    run("llama-gguf-split", "--split-max-tensors", "8", output / "llama-Q4_K_M.gguf", parts)
    shutil.copy(output / "llama-Q4_K_M.gguf.pt", parts.parent / "llama-00001-of-00003.gguf.pt")

    (alone := output / "alone").mkdir()
    smol = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    convert(smol, alone / "smol.gguf", "MOSTLY_Q8_0", vocabulary=True)
    shutil.copytree(source / "models", output / "vocabularies")


def convert(folder, path, type, vocabulary=False, **options):
    import conversion
    import gguf

    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)
    converter.no_mtp = True
    model = converter(folder, gguf.LlamaFileType[type], path, **options)
    model = getattr(model, "impl", model)  # Mistral 3's converter only wraps another.
    if not vocabulary:  # It refuses a tokenizer that it does not know.
        model.set_vocab = model._set_vocab_none
    model.write()


def quantize(source, target, type):
    run("llama-quantize", "--allow-requantize", source, target, type, "1")
    return target


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def _as_llama(path, folder):
    """The tensors of a file in float32, in the model that they were converted from."""
    import gguf
    import torch
    from conversion.llama import LlamaModel

    model = load_reference(folder).requires_grad_(False)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        rows = torch.arange(len(weight))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = LlamaModel.permute(rows, len(weight) // model.config.head_dim, None)
        weight[rows] = torch.tensor(tensors[names.get_name(name, try_suffixes=[".weight"])])
    return model
