"""The files that sentence-transformers saves beside a model, in its old layouts and its new one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from engine._errors import ModelError
from engine.models.checkpoints.gguf.repository import GgufRepository
from engine.models.checkpoints.repository import DownloadError, Repository

Json = Mapping[str, Any]
# Releases before 2.0 named the file after the model's type.
_TRANSFORMER_FILES = ("bert", "roberta", "camembert", "xlm-roberta")
_CONFIGURED = ("Pooling", "Dense", "LayerNorm", "LogitScore", "Normalize")


@dataclass(frozen=True, kw_only=True)
class SavedModule:
    kind: str
    """The name of its class, with the package unless that is sentence-transformers."""
    folder: str
    config: Json


@dataclass(frozen=True, kw_only=True)
class SentenceFiles:
    modules: tuple[SavedModule, ...] = ()
    model: Json = field(default_factory=dict)
    """config_sentence_transformers.json"""
    tokenizer_limit: object = None
    failure: str | None = None
    """Why the files cannot be read. It is raised only if the model pools."""


def read_sentence_files(repository: Repository) -> SentenceFiles:
    if isinstance(repository, GgufRepository):
        return SentenceFiles()
    try:
        listed = repository.find("modules.json")
    except DownloadError as error:  # A model that generates starts without the answer.
        return SentenceFiles(failure=str(error))
    if listed is None:
        stated = (repository.read_json("config.json") or {}).get("architectures")
        classifies = "ForSequenceClassification" in str(stated)
        return SentenceFiles(tokenizer_limit=_tokenizer_limit(repository) if classifies else None)
    try:
        return _listed_files(repository, listed)
    except ModelError as error:
        return SentenceFiles(failure=str(error))


def _listed_files(repository: Repository, listed: Path) -> SentenceFiles:
    try:
        entries = [(item["type"], item["path"]) for item in json.loads(listed.read_bytes())]
        if not entries or not all(isinstance(text, str) for entry in entries for text in entry):
            raise ValueError("it needs modules, each with a type and a path")
    except (ValueError, OSError, TypeError, KeyError) as error:
        raise ModelError(
            f"{listed} is not a list of modules ({type(error).__name__}: {error}). Fix the file."
        ) from error
    return SentenceFiles(
        modules=tuple(_module(repository, *entry) for entry in entries),
        model=repository.read_json("config_sentence_transformers.json") or {},
        tokenizer_limit=_tokenizer_limit(repository),
    )


def _module(repository: Repository, kind: str, folder: str) -> SavedModule:
    if (path := PurePosixPath(folder)).is_absolute() or ".." in path.parts:
        raise ModelError(
            f"The modules.json of {repository.name} has the path {folder!r}, which is outside "
            "the model. Fix the file."
        )
    if kind.startswith("sentence_transformers."):
        kind = kind.rpartition(".")[2]
    names = []
    if kind == "Transformer":
        names = [f"sentence_{name}_config.json" for name in _TRANSFORMER_FILES]
    elif kind in _CONFIGURED and path.parts:
        names = ["config.json"]
    found = (repository.read_json(str(path / name)) for name in names)
    return SavedModule(kind=kind, folder=str(path), config=next(filter(None, found), {}))


def _tokenizer_limit(repository: Repository) -> object:
    return (repository.read_json("tokenizer_config.json") or {}).get("model_max_length")
