"""A model's files, in a folder or on the hub."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from engine._errors import ModelError

_CHECK_NAME = "Check the name; for a private or gated model, set HF_TOKEN."
_CHECK_NETWORK = "Check the network and HF_ENDPOINT, or name a folder."
_CHECK_SPACE = "Check the network and the free space, and start again."
_WEIGHTS = (".safetensors", ".bin", ".safetensors.index.json", ".bin.index.json")
_TEXT = (".json", ".txt", ".jinja", ".model", ".tiktoken")
_MAX_HASHED_BYTES = 64 << 20


class DownloadError(ModelError):
    """The model may have this file, but it is not here and cannot be fetched."""


@dataclass(frozen=True)
class Repository:
    name: str
    """A folder, or a name on the hub."""
    revision: str | None = None
    download_dir: str | None = None
    safetensors_only: bool = False
    snapshot: Path | None = None
    """Once pinned to a commit on the hub: that commit's folder among the downloads."""

    def pinned(self, filename: str) -> "Repository":
        """At the commit that this file comes from, so that a push cannot mix two models' files."""
        if Path(self.name).is_dir() or (path := self.find(filename)) is None:
            return self
        snapshot = path.parents[filename.count("/")]
        return replace(self, revision=snapshot.name, snapshot=snapshot)

    def find(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be, or None if the model has none."""
        if (folder := Path(self.name)).is_dir():
            return folder / filename if (folder / filename).is_file() else None
        if self.snapshot:
            # A commit never changes, so the hub is not asked twice, nor its client imported.
            if (self.snapshot / filename).is_file():
                return self.snapshot / filename
            if (self.snapshot.parents[1] / ".no_exist" / self.snapshot.name / filename).is_file():
                return None
            if self._cached(filename) == "missing":
                return None
        return self._download(filename)

    def list_files(self) -> list[str]:
        """If the hub cannot be reached, it lists the files that are downloaded."""
        if (folder := Path(self.name)).is_dir():
            return _files_beneath(folder)
        from huggingface_hub import errors, list_repo_files

        try:
            return list_repo_files(self.name, revision=self.revision)
        except errors.HFValidationError as error:
            raise self._not_found("it is not a name that the hub allows") from error
        except errors.RevisionNotFoundError as error:
            raise self._no_revision() from error
        except Exception as error:  # The hub's errors, and its HTTP client's.
            if downloaded := _files_beneath(self._cached_snapshot()):
                return downloaded
            raise self._failure(None, error) from error

    def is_downloaded(self, filename: str) -> bool:
        return isinstance(self._cached(filename), Path)

    def read_beginning(self, filename: str, size: int) -> bytes:
        """The first bytes of a file on the hub. Empty on an error, which a download will report."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.name, filename, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        with (
            suppress(Exception),
            get_session().stream("GET", url, headers=headers, timeout=30) as response,
        ):
            return bytes(next(response.raise_for_status().iter_bytes(size)))
        return b""

    def digests(self) -> dict[str, str]:
        """A digest of each local file except the weights. Empty if the folder cannot be read."""
        folder = self.snapshot or Path(self.name)
        try:
            paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
            return {
                str(path.relative_to(folder)): file_digest(path)
                for path in paths
                if path.is_file() and not path.name.endswith(_WEIGHTS)
            }
        except OSError:
            return {}

    def is_offline(self) -> bool:
        if self.snapshot is None:
            return False
        from huggingface_hub import is_offline_mode

        return is_offline_mode()

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes(), object_hook=_special_float)
        except (ValueError, OSError) as error:
            raise ModelError(f"{path} cannot be read as JSON: {error}. Fix the file.") from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object. Fix the file.")
        return content

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        try:
            return Path(
                hf_hub_download(
                    self.name, filename, revision=self.revision, cache_dir=self.download_dir
                )
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError as error:
            raise self._not_found("it is not a name that the hub allows") from error
        except errors.RevisionNotFoundError as error:
            raise self._no_revision() from error
        except Exception as error:  # The hub's errors, its HTTP client's, and the disk's.
            if (cached := self._cached(filename)) is not None:
                return cached if isinstance(cached, Path) else None
            # A mirror's 404 does not say what is missing, but a pinned model is known to be there.
            if self.snapshot and _is_plain_404(error.__cause__):
                return None
            # Offline, a file that the model lacks looks like one that was never downloaded. Every
            # model has a config.json, so that one tells whether the model is here at all.
            if is_offline_mode() and filename != "config.json":
                return None
            raise self._failure(filename, error) from error

    def _cached(self, filename: str) -> Path | Literal["missing"] | None:
        """The cached file, "missing" if the cache knows that there is none, or else None."""
        from huggingface_hub import try_to_load_from_cache

        with suppress(ImportError, OSError, ValueError):
            if found := try_to_load_from_cache(
                self.name, filename, self.download_dir, self.revision
            ):
                return Path(found) if isinstance(found, str) else "missing"
            # Recent releases keep the list of a model's files when they download it whole.
            from huggingface_hub import errors, get_cached_repo_tree

            with suppress(errors.CachedRepoTreeNotFoundError):
                files = get_cached_repo_tree(
                    self.name, revision=self.revision, cache_dir=self.download_dir
                )
                if all(file.path != filename for file in files):
                    return "missing"
        return None

    def _cached_snapshot(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        name = repo_folder_name(repo_id=self.name, repo_type="model")
        folder = Path(self.download_dir or constants.HF_HUB_CACHE, name)
        reference = folder / "refs" / (revision := self.revision or "main")
        return folder / "snapshots" / (reference.read_text() if reference.is_file() else revision)

    def _no_revision(self) -> ModelError:
        return ModelError(f"{self.name} has no revision {self.revision!r}. Check --revision.")

    def _failure(self, filename: str | None, error: Exception) -> ModelError:
        """Without a file's name, it was the list of files that could not be fetched."""
        from huggingface_hub import errors, is_offline_mode

        if is_offline_mode():
            return self._not_found(
                "it is not downloaded", "Unset HF_HUB_OFFLINE, or name a folder."
            )
        # The client wraps most answers in an error that says that the file is not in its cache.
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(answer, errors.HfHubHTTPError):
            status = answer.response.status_code
            cause = f"the hub answered {status}"
            remedy = _remedy(status, gated=isinstance(answer, errors.GatedRepoError))
            unknown = status in (401, 403, 404) and not isinstance(answer, errors.GatedRepoError)
        elif filename is None or isinstance(error, errors.EntryNotFoundError):
            cause, remedy, unknown = "the hub cannot be reached", _CHECK_NETWORK, True
        else:
            cause, remedy, unknown = f"{type(error).__name__}: {error}", _CHECK_SPACE, False
        if filename is None or (filename == "config.json" and unknown):
            return self._not_found(cause, remedy)
        return DownloadError(
            f"Cannot download {filename} of {self.name} ({cause}). {remedy} "
            "To use only what is downloaded, set HF_HUB_OFFLINE=1."
        )

    def _not_found(self, cause: str, remedy: str = _CHECK_NAME) -> ModelError:
        return ModelError(
            f"Cannot find the model {self.name!r}: there is no such folder, and {cause}. {remedy}"
        )


def _files_beneath(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _is_plain_404(answer: BaseException | None) -> bool:
    """The client raises a subclass where the answer names its reason."""
    from huggingface_hub.errors import HfHubHTTPError

    return type(answer) is HfHubHTTPError and answer.response.status_code == 404


def _remedy(status: int, gated: bool) -> str:
    from huggingface_hub import get_token

    if status == 429:
        return "It limits the rate of requests: try again later."
    if status >= 500:
        return "The hub, or a proxy in front of it, has a server error: try again later."
    if not get_token():
        gate = "The model is gated: ask for access on its page, and set HF_TOKEN."
        return gate if gated else _CHECK_NAME
    if status == 401:
        return "Check the name, and that the token (HF_TOKEN, or `hf auth login`) is still valid."
    if gated:
        return "The model is gated, and the token's account has no access: ask for it on its page."
    return "Check the name, and that the token has permission to read this model."


def _special_float(item: dict[str, Any]) -> Any:
    """JSON has no such numbers, so transformers writes `{"__float__": "Infinity"}`."""
    special = len(item) == 1 and item.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(item["__float__"]) if special else item


def file_digest(path: Path) -> str:
    status = path.stat()
    if path.suffix in _TEXT and status.st_size <= _MAX_HASHED_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return f"{status.st_size} bytes, changed at {status.st_ctime_ns}"
