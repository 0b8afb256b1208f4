"""Finds the GGUF file that a name stands for: a path, `REPO:Q4_K_M` or `REPO/file.gguf`.

The `gguf` package is imported only once there is such a file.
"""

import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine._errors import ModelError
from engine.models.checkpoints.repository import Repository, file_digest

if TYPE_CHECKING:
    from engine.models.checkpoints.gguf.model_file import ModelFile

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# These files hold a vision tower, or a draft model for speculative decoding.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_MAX_LISTED = 30
# Enough for the header of any published model.
_PREVIEW_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class GgufRepository(Repository):
    """Stands in for a model's folder. Files that lie beside the GGUF file are not read."""

    origin: Repository
    filename: str
    """Within the origin. Of a split model, the first part."""

    def find(self, filename: str) -> Path | None:
        return None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        from engine.models.checkpoints.gguf.config import generation_config, model_config

        readers = {"config.json": model_config, "generation_config.json": generation_config}
        return readers[filename](self.open()) if filename in readers else None

    def digests(self) -> dict[str, str]:
        return {self.filename: file_digest(self.paths()[0])}

    def open(self) -> "ModelFile":
        from engine.models.checkpoints.gguf.header import Header
        from engine.models.checkpoints.gguf.model_file import ModelFile

        return ModelFile([Header(path) for path in self.paths()])

    def paths(self) -> list[Path]:
        """Downloads the parts if need be."""
        paths = []
        for name in _parts(self.filename):
            if (path := self.origin.find(name)) is None:
                raise ModelError(f"{self.origin.name} lacks {name}. Download or copy it.")
            paths.append(path)
        return paths


@dataclass(frozen=True, kw_only=True)
class GgufPreview(GgufRepository):
    """A model on the hub that is not downloaded yet. Its headers are enough to plan for it."""

    headers: "ModelFile | None"
    """None if the hub did not give them."""

    def open(self) -> "ModelFile":
        if self.headers is None:
            raise ModelError(
                f"Cannot read the header of {self.filename} without downloading all of it. "
                f"Download it first: hf download {self.origin.name} {self.filename}"
            )
        return self.headers

    def downloaded(self) -> GgufRepository:
        origin = self.origin.pinned(self.filename)
        return GgufRepository(self.name, origin=origin, filename=self.filename)


def gguf_repository(named: Repository) -> GgufRepository | None:
    """None if the name is that of a model in Hugging Face's format. It downloads no weights."""
    name = named.name
    if os.path.isdir(name):
        return None
    if os.path.isfile(name):
        name = os.path.abspath(name)
        origin, filename = replace(named, name=os.path.dirname(name)), os.path.basename(name)
        return GgufRepository(name, origin=origin, filename=_part(filename, 1))
    if found := re.fullmatch(r"(.+):([\w./-]+)", name):
        place = os.path.abspath(found[1]) if os.path.isdir(found[1]) else found[1]
    elif name.endswith(".gguf") and name.count("/") != 1:
        found = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", name)
        if found is None or os.path.isdir(name.partition("/")[0]):
            raise ModelError(f"Cannot find the model {name!r}: there is no such file.")
        place = found[1]
    else:
        return None
    origin = replace(named, name=place)
    filename = _choose(origin, found[2])
    name = f"{place}:{found[2]}"
    if os.path.isdir(place) or all(map(origin.is_downloaded, _parts(filename))):
        return GgufRepository(name, origin=origin.pinned(filename), filename=filename)
    return GgufPreview(name, origin=origin, filename=filename, headers=_headers(origin, filename))


def check_not_only_gguf(named: Repository) -> None:
    """unsloth's folders of GGUF files also have a config.json, and so would fail much later."""
    # By the name, so that other models cost no request to the hub.
    if "gguf" not in os.path.basename(named.name).lower():
        return
    files = named.list_files()
    if (models := _models(files)) and not any(f.endswith((".safetensors", ".bin")) for f in files):
        raise ModelError(
            f"{named.name} holds GGUF files. Name one by its quantization, as in "
            f"{named.name}:Q4_K_M, or by its name: {', '.join(models[:_MAX_LISTED])}."
        )


def _models(files: list[str]) -> list[str]:
    """One file for each model. Qwen publishes some both as one file and split."""
    names = {_part(name, 1) for name in files if name.endswith(".gguf")}
    return sorted(
        name
        for name in names
        if not _COMPANION.search(name)
        and not (_PART.search(name) and _PART.sub(".gguf", name) in names)
    )


def _part(filename: str, number: int) -> str:
    return _PART.sub(rf"-{number:05}-of-\1.gguf", filename)


def _parts(first: str) -> list[str]:
    count = int(found[1]) if (found := _PART.search(first)) else 1
    return [first, *(_part(first, number) for number in range(2, count + 1))]


def _choose(origin: Repository, wanted: str) -> str:
    """By a file's name, or by the quantization in it."""
    listed = origin.list_files()
    if wanted.endswith(".gguf") and wanted in listed:
        return _part(wanted, 1)
    files = _models(listed)
    tag = re.compile(rf"(^|[-./_]){re.escape(wanted)}[-./]", re.IGNORECASE)
    matches = [name for name in files if tag.search(name)]
    # UD-Q4_K_M, say, is another quantization than Q4_K_M.
    matches = [name for name in matches if f"ud-{wanted}".lower() not in name.lower()] or matches
    if len(matches) == 1:
        return matches[0]
    if not files:
        raise ModelError(f"{origin.name} has no GGUF files. Name it without :{wanted}.")
    raise ModelError(
        f"{origin.name} has {'several GGUF files' if matches else 'no GGUF file'} for {wanted}. "
        f"After the colon, name one of: {', '.join((matches or files)[:_MAX_LISTED])}."
    )


def _headers(origin: Repository, filename: str) -> "ModelFile | None":
    from engine.models.checkpoints.gguf.header import Header, TruncatedError
    from engine.models.checkpoints.gguf.model_file import ModelFile, check_implemented

    headers: list[Header] = []
    for name in _parts(filename):
        if not (beginning := origin.read_beginning(name, _PREVIEW_BYTES)):
            return None
        with tempfile.NamedTemporaryFile() as file:  # The header keeps it mapped.
            file.write(beginning)
            file.flush()
            try:
                headers.append(Header(Path(file.name), f"{name} of {origin.name}"))
            except TruncatedError:
                return None
        check_implemented(headers[0])
    return ModelFile(headers, only_headers=True)
