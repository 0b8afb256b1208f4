"""What transformers makes of a model's files: from the start cache, or else from transformers."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import engine
from engine._errors import ConfigError, ModelError
from engine._settings import CHECKPOINT_FORMATS, Settings
from engine.contract import Feature, WorkerConfig
from engine.models.checkpoints.gguf.repository import (
    GgufPreview,
    GgufRepository,
    check_not_only_gguf,
    gguf_repository,
)
from engine.models.checkpoints.quantized.scheme import find_config
from engine.models.checkpoints.repository import DownloadError, Repository
from engine.models.checkpoints.stored import stored_format
from engine.models.definition import Definition
from engine.models.lora.adapter import Adapter, find_adapter
from engine.models.lora.base_model import base_name, holder_of, is_adapter, with_vocabulary
from engine.models.lora.config import CONFIG_FILE
from engine.models.pooling.conversion import Conversion
from engine.models.pooling.sentence_files import read_sentence_files
from engine.models.weight_sizes import WeightSizes, weight_sizes
from engine.runtime.images.setup import with_images
from engine.runtime.startup.start_cache import load_record, store_record
from engine.text.chat import use_chat_template
from engine.text.tokenizer import Tokenizer

# These take part in reading a configuration or in converting a tokenizer.
_PACKAGES = (
    "transformers",
    "tokenizers",
    "sentencepiece",
    "protobuf",
    "tiktoken",
    "mistral-common",
)
# A change to these files, or to this one, invalidates the start cache.
_CODE = ("contract/*.py", "models/**/*.py", "text/tokenizer.py")
# transformers does without one of these if it cannot download it.
_OPTIONAL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class ModelReader:
    def __init__(
        self,
        settings: Settings,
        packages: Mapping[str, str],
        on_miss: Callable[[], None],
        preview: bool = False,
    ) -> None:
        """`on_miss` is called before the seconds that transformers takes to import.

        With `preview`, a GGUF file is not downloaded until `download_previewed` is called.
        """
        self._settings, self._on_miss = settings, on_miss
        self._sizes: dict[object, WeightSizes] = {}
        self.repository, self._adapter = self._model()
        if self._adapter:
            stated = self._config_json or {}
            overrides = with_vocabulary(self._adapter, stated, settings.hf_overrides)
            self._settings = replace(settings, hf_overrides=overrides)
        if not preview:
            self.download_previewed()
        if not isinstance(self.repository, GgufRepository) and settings.load_format != "dummy":
            check_not_only_gguf(self.repository)
        self._format = stored_format(self.repository)
        _check_format(self.repository, self._format, settings.quantization)
        self._sentence_files = read_sentence_files(self.holder_of("modules.json"))
        self._conversion = Conversion(
            runner=settings.runner, convert=settings.convert, pooler_config=settings.pooler_config
        )
        package = Path(engine.__file__).parent
        paths = [path for pattern in _CODE for path in sorted(package.glob(pattern))]
        code = (path.read_bytes() for path in (*paths, Path(__file__)))
        self._software = (
            sys.version,
            [packages.get(name) for name in _PACKAGES],
            hashlib.sha256(b"".join(code)).hexdigest(),
        )

    @property
    def can_plan(self) -> bool:
        """Whether the configuration can be read without downloading weights."""
        return not isinstance(self.repository, GgufPreview) or self.repository.headers is not None

    def holder_of(self, *filenames: str) -> Repository:
        return holder_of(self.repository, self._adapter, *filenames)

    def download_previewed(self) -> None:
        if isinstance(self.repository, GgufPreview):
            self.repository = self.repository.downloaded()
            # These were read from the header alone, which lacks the rope factors.
            for name in ("_config_json", "_config", "_definition"):
                vars(self).pop(name, None)

    def definition(self) -> tuple[Definition, Any]:
        """With the `eos_token_id` of the configuration."""
        return self._definition

    @cached_property
    def _definition(self) -> tuple[Definition, Any]:
        key = self._model_key("definition")
        if (record := load_record(key)) is None:
            config = self._config
            from engine.models.registry import define

            definition = define(
                config,
                self.repository,
                self._settings.trust_remote_code,
                self._settings.hf_overrides,
                conversion=self._conversion,
                sentence_files=self._sentence_files,
                token_id=lambda token: self.tokenizer().backend.token_to_id(token),
            )
            record = definition, getattr(config, "eos_token_id", None)
            # Any other runs on transformers' code, or on its own.
            # The key does not cover the tokenizer, from which a head's tokens may come.
            from_tokenizer = definition.head and definition.head.token_ids
            if Feature.TORCH_MODULES not in definition.spec.requires and not from_tokenizer:
                store_record(key, record)
        definition = replace(record[0], adapter=self._adapter)
        return with_images(definition, self._settings), record[1]

    def weight_sizes(self, definition: Definition, config: WorkerConfig) -> WeightSizes:
        """Kept, since counting takes seconds for a model with thousands of experts."""
        form = config.world_size, tuple(sorted(config.model.requires)), config.capabilities.packed
        if form not in self._sizes:
            self._sizes[form] = self._count_weights(definition, config, form)
        return self._sizes[form]

    def _count_weights(
        self, definition: Definition, config: WorkerConfig, form: object
    ) -> WeightSizes:
        stored = None if self._settings.load_format == "dummy" else self.repository
        if isinstance(stored, GgufPreview) or Feature.TORCH_MODULES in definition.spec.requires:
            return weight_sizes(definition, stored, config)
        is_gguf = isinstance(stored, GgufRepository)
        formats = stored and (stored.digests() if is_gguf else self._format and find_config(stored))
        key = self._model_key("weights", formats, form, self._adapter and self._adapter.digest)
        sizes: WeightSizes | None = load_record(key)
        if sizes is None:
            store_record(key, sizes := weight_sizes(definition, stored, config))
        return sizes

    def tokenizer(self) -> Tokenizer:
        tokenizer = self._load_tokenizer()
        if self._adapter and not self._settings.tokenizer:
            # An adapter may bring a template and no tokenizer.
            template = self._adapter.repository.find("chat_template.jinja")
            if template and self.holder_of(*_VOCABULARY_FILES) is self.repository:
                use_chat_template(tokenizer, str(template))
        if variables := self._settings.default_chat_template_kwargs:
            # transformers would take these for itself, and every chat request would fail.
            own = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
            if reserved := variables.keys() & own:
                raise ConfigError(
                    f"--default-chat-template-kwargs may not set {min(reserved)}. Leave it out."
                )
            tokenizer.chat_template_kwargs = variables
        return tokenizer

    def _load_tokenizer(self) -> Tokenizer:
        other = self._settings.tokenizer
        if other:
            source = self._repository(other, None, "tokenizer_config.json")
        else:
            source = self.holder_of(*_VOCABULARY_FILES)
        if isinstance(source, GgufPreview):
            source = source.downloaded()
        before = source.digests()
        if before and (saved := load_record(self._tokenizer_key(source, before))):
            return Tokenizer.restored(saved)
        complete = bool(before) and _fetch_optional_files(source)
        tokenizer = self._read_tokenizer(source)
        # A download adds files. Any other change came while they were being read.
        after = source.digests()
        unchanged = before.items() <= after.items() if source.snapshot else before == after
        if complete and unchanged and (saved := tokenizer.saved()):
            store_record(self._tokenizer_key(source, after), saved)
        return tokenizer

    def _read_tokenizer(self, source: Repository) -> Tokenizer:
        if isinstance(source, GgufRepository):
            from engine.models.checkpoints.gguf.vocabulary import gguf_tokenizer

            return Tokenizer.wrapping(gguf_tokenizer(source.open().header))
        return Tokenizer(
            source.name,
            self._settings.trust_remote_code,
            revision=source.revision,
            cache_dir=source.download_dir,
            **({} if self._settings.tokenizer else {"config": self._config}),
        )

    @cached_property
    def _config_json(self) -> dict[str, Any] | None:
        return self.repository.read_json("config.json")

    @cached_property
    def _config(self) -> Any:
        self._on_miss()
        import_module("torch")  # First, since transformers would hide why it does not import.
        from engine.models.config import parse_config

        trusted, overrides = self._settings.trust_remote_code, self._settings.hf_overrides
        return parse_config(self._config_json, self.repository, trusted, overrides)

    def _model(self) -> tuple[Repository, Adapter | None]:
        """Where the settings name a LoRA adapter: its base, and the adapter."""
        name, revision = self._settings.model, self._settings.revision
        try:
            repository = self._repository(name, revision, "config.json")
        except ModelError:  # Offline or on a mirror, a missing config.json reads as no model.
            if not is_adapter(repository := self._named(name, revision)):
                raise
        else:
            if isinstance(repository, GgufRepository) or not is_adapter(repository):
                return repository, None
        adapter = find_adapter(name, repository)
        base = base_name(adapter)
        try:
            return self._repository(base, adapter.config.base_revision, "config.json"), adapter
        except ModelError as error:
            raise ModelError(
                f"{error} It is the base of the adapter {name}: to use another, change "
                f"base_model_name_or_path in its {CONFIG_FILE}."
            ) from error

    def _repository(self, name: str, revision: str | None, first_file: str) -> Repository:
        named = self._named(name, revision)
        return gguf_repository(named) or named.pinned(first_file)

    def _named(self, name: str, revision: str | None) -> Repository:
        settings = self._settings
        # Absolute, since a worker on a cluster has another working directory.
        return Repository(
            os.path.abspath(name) if os.path.isdir(name) else name,
            revision,
            settings.download_dir and os.path.abspath(settings.download_dir),
            safetensors_only=settings.load_format == "safetensors",
        )

    def _tokenizer_key(self, source: Repository, digests: Mapping[str, str]) -> str:
        # transformers also goes by the name. Offline, a file that is not here counts as absent.
        config = None if self._settings.tokenizer else self._config_json
        origin = source.name, source.revision, source.is_offline()
        return self._key("tokenizer", origin, digests, config, self._settings.trust_remote_code)

    def _model_key(self, *inputs: object) -> str:
        return self._key(*inputs, self._config_json, self._sentence_files, self._conversion)

    def _key(self, *inputs: object) -> str:
        key = self._software, self._settings.hf_overrides, inputs
        return hashlib.sha256(repr(key).encode()).hexdigest()


def _check_format(repository: Repository, stored: str | None, quantization: str | None) -> None:
    if quantization in CHECKPOINT_FORMATS and CHECKPOINT_FORMATS[quantization] != stored:
        found = f"stored as {stored}" if stored else "not stored quantized"
        raise ConfigError(
            f"--quantization {quantization} names the format of a checkpoint, and "
            f"{repository.name} is {found}. Drop the flag: the format is found without it."
        )


def _fetch_optional_files(source: Repository) -> bool:
    """Whether each of them is now here, or is known not to exist."""
    try:
        for name in _OPTIONAL_FILES:
            source.find(name)
    except DownloadError:
        return False
    return True
