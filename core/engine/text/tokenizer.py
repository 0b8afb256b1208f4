"""The model's tokenizer, safe to call from any thread."""

import io
import pickle
import re
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Self, cast

import tokenizers

from engine._errors import ModelError, RequestError

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Far above any language's average, so that a longer text cannot fit and need not be tokenized.
_MAX_CHARACTERS_PER_TOKEN = 64
_UNREADABLE_MODEL = (
    "If its tokenizer.model is SentencePiece's, the file is damaged, or you need to "
    "`pip install sentencepiece protobuf`. If not:"
)
# Nobody can type it, and it is unchanged by what templates do to text, such as `tojson`.
_SPLIT_MARK = str(uuid.uuid4().int)
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


def prompt_too_long(size: str, context_len: int) -> RequestError:
    return RequestError(
        # Clients such as litellm know this error by its first words.
        f"This model's maximum context length is {context_len} tokens, output included, but the "
        f"prompt has {size}. Shorten the prompt, or raise --max-model-len if the model allows."
    )


def _processor_chat_template(name: str, options: Mapping[str, Any]) -> str | None:
    """Some models that take images, as Mistral Small 3.1, keep theirs only there."""
    from transformers import ProcessorMixin

    where = {key: options.get(key) for key in ("revision", "cache_dir")}
    try:
        settings, _ = ProcessorMixin.get_processor_dict(name, **where)
    except OSError:  # A model that is downloaded starts while the hub is down.
        return None
    return cast("str | None", settings.get("chat_template"))


class _SplitText(str):
    """A text whose pieces are tokenized apart, so that no special token forms across two."""

    pieces: list[str]


@dataclass(frozen=True, kw_only=True)
class SavedTokenizer:
    """A tokenizer as transformers set it up. Only `pretrained` needs transformers to be read."""

    backend: str
    encode_special_tokens: bool
    """The one setting that the backend does not serialize."""
    eos_token_id: int | None
    pretrained: bytes
    """transformers' object, pickled without the backend."""


class _Pickler(pickle.Pickler):
    backend: object

    def persistent_id(self, item: object) -> str | None:
        return "backend" if item is self.backend else None


class _Unpickler(pickle.Unpickler):
    backend: object

    def persistent_load(self, name: str) -> object:
        return self.backend


class Tokenizer:
    context_len: int | None = None
    chat_template_kwargs: Mapping[str, Any] = MappingProxyType({})
    """The template's variables where a request does not set them."""
    _pretrained: Any
    _unpickling: threading.Lock

    def __init__(self, name: str, trust_remote_code: bool = False, **options: Any) -> None:
        """The options are those of `AutoTokenizer.from_pretrained`."""
        from transformers import AutoTokenizer  # It takes seconds, and loads torch.

        fix = "Name another with --tokenizer, or send token ids with --skip-tokenizer-init."
        try:
            # If mistral-common is installed, the default is its tokenizer, which has no backend.
            pretrained = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, mistral_format=False, **options
            )
            backend = pretrained.backend_tokenizer
            if not pretrained.chat_template and hasattr(options.get("config"), "vision_config"):
                pretrained.chat_template = _processor_chat_template(name, options)
        except Exception as error:  # A damaged file surfaces as any type of error.
            detail = " ".join(str(error).split())[:200]
            if "tiktoken" in detail:  # transformers' last resort for a tokenizer.model.
                detail = f"{_UNREADABLE_MODEL} {detail}"
            raise ModelError(f"Cannot load the tokenizer of {name}: {detail} {fix}") from error
        # Given no files, transformers makes up a tokenizer that knows only its special tokens.
        if backend.get_vocab_size() <= len(pretrained.all_special_ids):
            raise ModelError(f"{name} has no tokenizer files. {fix}")
        self._set_up(backend, pretrained.eos_token_id, pretrained)

    @classmethod
    def wrapping(cls, pretrained: Any) -> Self:
        """From transformers' object."""
        tokenizer = cls.__new__(cls)
        tokenizer._set_up(pretrained.backend_tokenizer, pretrained.eos_token_id, pretrained)
        return tokenizer

    @classmethod
    def restored(cls, saved: SavedTokenizer) -> Self:
        backend = tokenizers.Tokenizer.from_str(saved.backend)
        backend.encode_special_tokens = saved.encode_special_tokens
        tokenizer = cls.__new__(cls)
        tokenizer._set_up(backend, saved.eos_token_id, saved.pretrained)
        return tokenizer

    def saved(self) -> SavedTokenizer | None:
        """None if it has code that came with the model, or would not be restored as it is."""
        if not type(self.pretrained).__module__.startswith("transformers."):
            return None
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.backend = self.backend
        try:
            pickler.dump(self.pretrained)
            backend = self.backend.to_str()
            if tokenizers.Tokenizer.from_str(backend).to_str() != backend:
                return None
        except Exception:  # tokenizers raises a bare one for a part that is written in Python.
            return None
        return SavedTokenizer(
            backend=backend,
            encode_special_tokens=self.backend.encode_special_tokens,
            eos_token_id=self.eos_token_id,
            pretrained=pickled.getvalue(),
        )

    @property
    def pretrained(self) -> Any:
        """transformers' object. For a restored tokenizer, the first use takes about a second."""
        with self._unpickling:
            if isinstance(self._pretrained, bytes):
                unpickler = _Unpickler(io.BytesIO(self._pretrained))
                unpickler.backend = self.backend
                self._pretrained = unpickler.load()
            return self._pretrained

    def _set_up(self, backend: Any, eos_token_id: int | None, pretrained: Any) -> None:
        self.backend, self.eos_token_id = backend, eos_token_id
        self._pretrained, self._unpickling = pretrained, threading.Lock()
        self.backend.no_truncation()
        self.backend.no_padding()
        self.token_bytes = lru_cache(maxsize=1 << 16)(self._token_bytes)
        added = self.backend.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        texts = (added[token_id].content for token_id in self.special_ids)
        special = [re.escape(text) for text in texts if len(text) > 1]
        self._before_special = re.compile(f"(?=(?:{'|'.join(special) or '(?!)'}))(.)", re.DOTALL)
        self.anchor = self.encode("a", add_special_tokens=False)
        """A prefix for decoding, so that the tokens after it read as in the middle of a text."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text is not valid Unicode at character {error.start}. Send it as UTF-8."
            ) from error
        # The batch call releases the GIL, so a long prompt does not hold up the step loop.
        first, *rest = text.pieces if isinstance(text, _SplitText) else [text]
        (encoding,) = self.backend.encode_batch_fast([first], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        if rest:
            # After a line break that is then dropped, or SentencePiece would begin with a space.
            prefixed = ["\n" + piece for piece in ["", *rest]]
            lead, *others = self.backend.encode_batch_fast(prefixed, add_special_tokens=False)
            token_ids += [token_id for other in others for token_id in other.ids[len(lead) :]]
        return token_ids

    def has_token(self, text: str) -> bool:
        return self.backend.token_to_id(text) is not None

    def check_length(self, characters: int) -> None:
        """Refuse a text that is sure not to fit, before any work is done on it."""
        if self.context_len and characters > _MAX_CHARACTERS_PER_TOKEN * self.context_len:
            raise prompt_too_long(f"{characters:,} characters", self.context_len)

    def escape(self, text: str) -> str:
        """Mark what reads like a special token, before it goes into a larger text."""
        return self._before_special.sub(rf"\g<1>{_SPLIT_MARK}", text)

    def escape_token(self, text: str, token: str) -> str:
        """As `escape`, for one token, which need not be special."""
        return text.replace(token, token[0] + _SPLIT_MARK + token[1:])

    def marked(self, text: str) -> str:
        """The way back from `with_escapes`, for a text that is to be edited."""
        return _SPLIT_MARK.join(text.pieces) if isinstance(text, _SplitText) else text

    def with_escapes(self, marked: str) -> str:
        """The larger text without the marks. `encode` gives plain tokens for what was marked."""
        if _SPLIT_MARK not in marked:
            return marked
        text = _SplitText(marked.replace(_SPLIT_MARK, ""))
        text.pieces = marked.split(_SPLIT_MARK)
        return text

    def tail(self, text: str, characters: int) -> str:
        """The end of a text, with the escapes that fall within it."""
        if not isinstance(text, _SplitText):
            return text[-characters:]
        pieces = []
        for piece in reversed(text.pieces):
            pieces.append(piece[-characters:])
            if (characters := characters - len(piece)) <= 0:
                break
        return self.with_escapes(_SPLIT_MARK.join(reversed(pieces)))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def token_text(self, token_id: int) -> str:
        """A token's text; for a part of a character, its bytes as OpenAI spells them."""
        raw = self.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _token_bytes(self, token_id: int) -> bytes:
        # Decoded after another, since alone it may lose its leading space.
        before = self.decode(self.anchor, skip_special_tokens=False)
        text = self.decode([*self.anchor, token_id], skip_special_tokens=False)[len(before) :]
        if INCOMPLETE in text:
            spelling = self.backend.id_to_token(token_id)
            if re.fullmatch("<0x..>", spelling):
                return bytes.fromhex(spelling[3:5])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()
