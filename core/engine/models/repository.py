"""A model's files, in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine._errors import ModelError

_CHECK_NAME = "Check the name; for a private or gated model, set HF_TOKEN."
_CHECK_NETWORK = "Check the network and HF_ENDPOINT, or name a folder."


@dataclass(frozen=True)
class Repository:
    name: str
    """A folder, or a name on the hub."""
    revision: str | None = None
    download_dir: str | None = None
    safetensors_only: bool = False

    def find(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be, or None if the model has none."""
        if (folder := Path(self.name)).is_dir():
            return folder / filename if (folder / filename).is_file() else None
        return self._download(filename)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, OSError) as error:
            raise ModelError(f"{path} cannot be read as JSON: {error}. Mend the file.") from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object. Mend the file.")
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
        except errors.EntryNotFoundError as error:
            # Offline, a file that the model lacks looks like one that was never downloaded. Every
            # model has a config.json, so that one tells whether the model is here at all.
            if filename != "config.json":
                return None
            if is_offline_mode():
                raise self._not_found(
                    "it is not downloaded", "Unset HF_HUB_OFFLINE, or name a folder."
                ) from error
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise self._not_found("the hub does not serve it") from error
            raise self._not_found("the hub cannot be reached", _CHECK_NETWORK) from error
        except errors.HFValidationError as error:
            raise self._not_found("it is not a name that the hub allows") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(
                f"{self.name} has no revision {self.revision!r}. Check --revision."
            ) from error
        except errors.HfHubHTTPError as error:
            raise self._not_found(f"the hub answered {error.response.status_code}") from error
        except Exception as error:  # Its HTTP client's errors, and the disk's.
            raise ModelError(
                f"Cannot download {filename} of {self.name} ({type(error).__name__}: {error}). "
                "Check the network and the free space, and start again."
            ) from error

    def _not_found(self, cause: str, remedy: str = _CHECK_NAME) -> ModelError:
        return ModelError(
            f"Cannot find the model {self.name!r}: there is no such folder, and {cause}. {remedy}"
        )
