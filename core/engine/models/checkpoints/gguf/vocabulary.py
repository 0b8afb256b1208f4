"""Rebuilds a tokenizer from a GGUF file's vocabulary."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    convert_gguf_tokenizer,
)

from engine._errors import ModelError
from engine.models.checkpoints.gguf.config import tokens_and_types
from engine.models.checkpoints.gguf.header import Header

_FIX = "Name the original model with --tokenizer, or send token ids with --skip-tokenizer-init."
# By `tokenizer.ggml.pre`, whose name implies the settings that the file has no keys for.
_SPLITS = GGUF_PRE_TOKENIZER_SPLITS | {"pixtral": GGUF_PRE_TOKENIZER_SPLITS["tekken"]}
_AS_GPT2 = ("gpt-2", "phi-2")
_AS_GPT2_WITH_SINGLE_DIGITS = ("smollm", "starcoder", "refact")
_NORMALIZED = ("qwen2", "qwen35", "deepseek-r1-qwen")
_WITH_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
_IGNORE_MERGES = (*_WITH_BOS, "gpt-4o")
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def gguf_tokenizer(header: Header) -> Any:
    """transformers' object, with the file's special tokens and chat templates."""
    kind = header.get("tokenizer.ggml.model", "none")
    if kind not in ("gpt2", "llama"):
        problem = f"a vocabulary of the type {kind!r:.40}, which is not implemented"
        found = "no vocabulary" if kind in ("none", "no_vocab") else problem
        raise ModelError(f"{header.name} has {found}. {_FIX}")
    try:
        return _tokenizer(header, kind)
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises bare ones.
        detail = " ".join(str(error).split())[:120]
        raise ModelError(
            f"The vocabulary in {header.name} is damaged ({detail}). {_FIX}"
        ) from error


def _tokenizer(header: Header, kind: str) -> Any:
    (tokens, types), pre = tokens_and_types(header), header.get("tokenizer.ggml.pre")
    build = _byte_level if kind == "gpt2" else _sentencepiece
    backend = build(header, tokens, types)
    ids = {
        name: token_id
        for name, key in _SPECIAL_KEYS.items()
        if (token_id := header.get(f"tokenizer.ggml.{key}_token_id", -1)) in range(len(tokens))
        # `pad_token_id` may be an ordinary token, which detokenizing would then skip.
        and (name != "pad" or types[token_id] != TokenType.NORMAL)
    }
    by_default = {"bos": kind == "llama" or pre in _WITH_BOS, "eos": False}
    added = {
        name: ids[name]
        for name, default in by_default.items()
        if name in ids and header.get(f"tokenizer.ggml.add_{name}_token", default)
    }
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_templates(header),
        **{f"{name}_token": tokens[token_id] for name, token_id in ids.items()},
    )
    pretrained.backend_tokenizer.post_processor = TemplateProcessing(
        single=["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added),
        special_tokens=[
            {"id": name, "ids": [token_id], "tokens": [tokens[token_id]]}
            for name, token_id in added.items()
        ],
    )
    return pretrained


def _byte_level(header: Header, tokens: list[str], types: list[int]) -> Any:
    """Byte-level BPE. transformers' converter loses SmolLM's digit splitting and some special
    tokens."""
    pre = header.get("tokenizer.ggml.pre")
    if pre in _SPLITS:
        first: list[Any] = [pre_tokenizers.Split(Regex(_SPLITS[pre]), behavior="isolated")]
    elif pre in (*_AS_GPT2, *_AS_GPT2_WITH_SINGLE_DIGITS):
        first = [] if pre in _AS_GPT2 else [pre_tokenizers.Digits(individual_digits=True)]
    else:
        raise ModelError(
            f"{header.name} has the pre-tokenizer {pre!r:.40}, which is not implemented. {_FIX}"
        )
    backend = Tokenizer(
        models.BPE(
            {token: index for index, token in enumerate(tokens)},
            [tuple(merge.split(" ")) for merge in header.get("tokenizer.ggml.merges", [])],
            ignore_merges=pre in _IGNORE_MERGES,
        )
    )
    if pre in _NORMALIZED:
        backend.normalizer = normalizers.NFC()
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in _SPLITS)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, last])
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(
        [
            AddedToken(token, special=type == TokenType.CONTROL, normalized=False)
            for token, type in zip(tokens, types, strict=True)
            if type in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return backend


def _sentencepiece(header: Header, tokens: list[str], types: list[int]) -> Any:
    architecture = header.get("general.architecture")
    vocabulary = {"tokens": tokens, "token_type": types, "tokenizer_type": "llama"}
    backend, _ = convert_gguf_tokenizer(
        architecture, vocabulary | {"scores": header.get("tokenizer.ggml.scores")}
    )
    if architecture == "llama" and not header.get("tokenizer.ggml.add_space_prefix", True):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    if architecture == "phi3":  # Its markers take the white space after them. No key says so.
        backend.add_tokens(
            [
                AddedToken(token.content, special=token.special, normalized=False, rstrip=True)
                for token in backend.get_added_tokens_decoder().values()
                if token.content not in ("<unk>", "<s>", "<|endoftext|>")
            ]
        )
    return backend


def _chat_templates(header: Header) -> Any:
    default = header.get("tokenizer.chat_template")
    names = header.get("tokenizer.chat_templates", [])
    named = {name: header.get(f"tokenizer.chat_template.{name}") for name in names}
    return {"default": default, **named} if default and named else default
