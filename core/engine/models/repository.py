"""A model's files, in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine._errors import ModelError


@dataclass(frozen=True)
class Repository:
    name: str
    """A folder, or a name on the hub."""
    revision: str | None = None
    download_dir: str | None = None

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
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    self.name, filename, revision=self.revision, cache_dir=self.download_dir
                )
            )
        except errors.EntryNotFoundError as error:
            # Offline, a file that the model lacks looks like one that was never downloaded. Every
            # model has a config.json, so that one tells whether the model is here at all.
            if filename != "config.json" or isinstance(error, errors.RemoteEntryNotFoundError):
                return None
            raise self._not_found("the hub does not serve it or cannot be reached") from error
        except errors.HFValidationError as error:
            raise self._not_found("it is not a name that the hub allows") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(
                f"{self.name} has no revision {self.revision!r}. Check --revision."
            ) from error
        except errors.HfHubHTTPError as error:
            raise self._not_found(f"the hub answered {error.response.status_code}") from error

    def _not_found(self, cause: str) -> ModelError:
        return ModelError(
            f"Cannot find the model {self.name!r}: there is no such folder, and {cause}. "
            "Check the name; for a private or gated model, set HF_TOKEN."
        )
