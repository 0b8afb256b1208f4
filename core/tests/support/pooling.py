"""Tiny random models that pool, and what transformers makes of them."""

import json
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from support.models import BOS, EOS, VOCAB_SIZE, byte_tokenizer

POSITIONS = 64
TEXTS = ["a cat", "The quick brown fox jumps over the lazy dog.", "x", "Rain, and more rain"]
_ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]


def letter_tokenizer(token_types):
    """One token a character. Pairs are framed as for BERT, or without types as for RoBERTa."""
    characters = string.ascii_letters + string.digits + string.punctuation
    pieces = [*_SPECIAL, *characters, *(f"##{character}" for character in characters)]
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens(_SPECIAL)
    second = "$B:1 [SEP]:1" if token_types else "[SEP] $B [SEP]"
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] {second}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * token_types]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", sep_token="[SEP]", model_input_names=names
    )


def save_pooling_model(folder, model_type="bert", labels=0, **changes):
    """With no labels it has no head."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
    }
    if model_type in _ENCODERS:
        is_bert = model_type == "bert"
        sizes |= {"pad_token_id": 1, "type_vocab_size": 1 + is_bert}
        sizes["max_position_embeddings"] += 0 if is_bert else 2
        tokenizer = letter_tokenizer(is_bert)
    else:
        sizes |= {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": BOS}
        sizes |= {"eos_token_id": EOS, "pad_token_id": EOS}
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = "</s>"
    if labels:
        sizes["id2label"] = {index: f"class {index}" for index in range(labels)}
    torch.manual_seed(0)
    kind = AutoModelForSequenceClassification if labels else AutoModel
    model = kind.from_config(AutoConfig.for_model(model_type, **sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.12)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_json(folder, name, content):
    (path := Path(folder, name)).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_modules(folder, *modules, transformer=None, model=None):
    """As sentence-transformers 2 to 5 saved them. A module is its class's name and its config."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, start=1):
        entries.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config:
            write_json(folder, f"{index}_{kind}/config.json", config)
    write_json(folder, "modules.json", entries)
    write_json(folder, "sentence_bert_config.json", transformer or {})
    write_json(folder, "config_sentence_transformers.json", model or {})
    return str(folder)


def save_embedder(folder, model_type="bert", **files):
    """The mean of the tokens, normalized, as most published encoders give."""
    mean = "Pooling", {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    return add_modules(save_pooling_model(folder, model_type), mean, ("Normalize", None), **files)


def hidden_states(folder, texts, **tokenizing):
    """`[tokens, width]` for each text."""
    outputs = _outputs(AutoModel, folder, [(text,) for text in texts], tokenizing)
    return [output.last_hidden_state[0].numpy() for output in outputs]


def mean_embeddings(folder, texts, **tokenizing):
    means = [torch.tensor(rows.mean(0)) for rows in hidden_states(folder, texts, **tokenizing)]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()


def class_logits(folder, inputs, **tokenizing):
    """An input is a text or a pair."""
    inputs = [(item,) if isinstance(item, str) else item for item in inputs]
    outputs = _outputs(AutoModelForSequenceClassification, folder, inputs, tokenizing)
    return torch.cat([output.logits for output in outputs])


def _outputs(kind, folder, inputs, tokenizing):
    model = kind.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return [model(**tokenizer(*item, return_tensors="pt", **tokenizing)) for item in inputs]
