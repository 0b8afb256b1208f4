"""Checks a prompt's images, and expands their placeholders to image tokens."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from engine._errors import ConfigError, ModelError, RequestError
from engine._settings import Settings
from engine.contract import EngineError, WorkerConfig
from engine.models.checkpoints.repository import Repository
from engine.models.definition import Definition
from engine.models.layers.vision import Vision
from engine.runtime.images.encoder import Encoder
from engine.runtime.images.messages import ImageConfig, Layout
from engine.runtime.images.setup import image_limit, image_refusal, vision_of
from engine.scheduling.images import PromptImage, PromptImages
from engine.text.images import Placeholder
from engine.text.tokenizer import Tokenizer, prompt_too_long

logger = logging.getLogger(__name__)

# A URL is short, so the size of a request does not bound what it makes the server hold.
_FULL_IMAGES_PER_PROMPT = 8


def images_of(multi_modal_data: object) -> list[object]:
    if not isinstance(data := multi_modal_data or {}, Mapping) or data.keys() - {"image"}:
        raise RequestError('multi_modal_data takes only images, as in {"image": [first, second]}.')
    given = data.get("image", [])
    return list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class _Image:
    digest: bytes
    content: bytes
    layout: Layout
    tokens: int
    """How many are replaced by its embeddings."""


@dataclass(frozen=True)
class Expanded:
    prompt: str | list[int]
    """With each image's tokens in the place of its placeholder."""
    _images: list[_Image]
    _vision: Vision
    _encoder: Encoder

    def locate(self, token_ids: Sequence[int]) -> PromptImages:
        """`token_ids` are those of `prompt`."""
        found = np.flatnonzero(np.array(token_ids) == self._vision.token_id).astype(np.int32)
        ends = np.cumsum([image.tokens for image in self._images])
        if len(found) != ends[-1]:
            raise RequestError(
                f"The prompt has {len(found)} image tokens, and its images fill {ends[-1]}. "
                "Write one placeholder for each image, and none of the tokens that replace it."
            )
        images = tuple(
            PromptImage(
                digest=image.digest,
                positions=positions,
                bidirectional_spans=_runs(positions) if self._vision.bidirectional else (),
                encode=partial(self._encoder.encode, image.digest, image.content, image.tokens),
            )
            for image, positions in zip(self._images, np.split(found, ends[:-1]), strict=True)
        )
        if self._vision.mrope is None:
            return PromptImages(images=images)
        # The tokens of an image share a position, and the next is its longer side further on.
        steps = np.ones(len(token_ids), np.int32)
        steps[found] = 0
        steps[found[ends - 1]] = [max(image.layout.grid or ()) for image in self._images]
        positions, delta = steps.cumsum(dtype=np.int32) - steps, int(steps.sum()) - len(steps)
        return PromptImages(images=images, rope_positions=positions, rope_delta=delta)


class ImageInputs:
    """Runs on the caller's thread, as `Intake` does."""

    def __init__(
        self,
        settings: Settings,
        definition: Definition,
        config: WorkerConfig,
        repository: Repository,
        tokenizer: Tokenizer | None,
    ) -> None:
        vision = vision_of(definition)
        self._refusal, self._ready = image_refusal(definition, settings, config), None
        if vision and tokenizer and not self._refusal:
            self._ready = _Reader(settings, vision, repository, tokenizer)
        elif vision:
            logger.info("%s", self._refusal)

    def placeholder(self) -> Placeholder:
        return self._reader.placeholder

    def expand(self, prompt: str | Iterable[int], images: Sequence[object]) -> Expanded:
        """An image is a URL, a file's bytes, a PIL image or an array."""
        return self._reader.expand(prompt, images)

    def close(self) -> None:
        if self._ready is not None:
            self._ready.encoder.close()

    @property
    def _reader(self) -> "_Reader":
        if self._ready is None:
            raise RequestError(str(self._refusal))
        return self._ready


class _Reader:
    def __init__(
        self, settings: Settings, vision: Vision, repository: Repository, tokenizer: Tokenizer
    ) -> None:
        from engine.runtime.images.sources import Sources  # urllib is slow to import.

        self._settings, self._vision, self._tokenizer = settings, vision, tokenizer
        self._sources, self._limit = Sources(settings), image_limit(settings)
        other = settings.tokenizer
        config = ImageConfig(
            vision=vision,
            repository=repository,
            tokenizer=Repository(other, None, repository.download_dir) if other else repository,
            random_weights=settings.load_format == "dummy",
            trust_remote_code=settings.trust_remote_code,
            hf_overrides=dict(settings.hf_overrides or {}),
            processor_options=dict(settings.mm_processor_kwargs or {}),
            max_pixels=settings.max_image_pixels,
        )
        self.encoder = Encoder(config, int(settings.mm_processor_cache_gb * 2**30))
        if settings.mm_processor_kwargs:
            self._try_options()

    @property
    def placeholder(self) -> Placeholder:
        vision = self._vision
        tokens = self._token_text(vision.expanded_id), self._token_text(vision.token_id)
        return Placeholder("".join(map(self._token_text, vision.placeholder_ids)), tokens)

    def expand(self, prompt: str | Iterable[int], given: Sequence[object]) -> Expanded:
        if len(given) > self._limit:
            raise RequestError(
                f"The prompt has {len(given)} images, and the limit is {self._limit}. "
                "Send fewer, or raise --limit-mm-per-prompt."
            )
        tokenizer, mark = self._tokenizer, self._vision.expanded_id
        if isinstance(prompt, str):
            first, *rest = tokenizer.marked(prompt).split(self._token_text(mark))
            self._check_count(len(rest), len(given))
            images = list(self._read(given))
            text = (image.layout.text + after for image, after in zip(images, rest, strict=True))
            whole = tokenizer.with_escapes(first + "".join(text))
            return Expanded(whole, images, self._vision, self.encoder)
        ids = list(prompt)
        self._check_count(ids.count(mark), len(given))
        images = list(self._read(given))
        own = (tokenizer.encode(image.layout.text, False) for image in images)
        ids = [item for token in ids for item in (next(own) if token == mark else (token,))]
        return Expanded(ids, images, self._vision, self.encoder)

    def _check_count(self, placeholders: int, images: int) -> None:
        if placeholders != images:
            raise RequestError(
                f"The prompt has {placeholders} placeholders for {images} images. Write "
                f"{self.placeholder.text} once for each, or use a chat template that does."
            )

    def _read(self, given: Sequence[object]) -> Iterator[_Image]:
        """It stops at the first image that is one too many."""
        token, context_len = self._token_text(self._vision.token_id), self._tokenizer.context_len
        tokens, bytes_left = 0, _FULL_IMAGES_PER_PROMPT * self._settings.max_image_bytes
        for item in given:
            content = self._content(item)
            if isinstance(item, str) and (bytes_left := bytes_left - len(content)) < 0:
                raise RequestError(
                    f"The images together have more than {_FULL_IMAGES_PER_PROMPT} times "
                    "--max-image-bytes. Send fewer, or raise it."
                )
            digest = hashlib.sha256(content).digest()
            layout = self.encoder.layout(digest, content)
            image = _Image(digest, content, layout, layout.text.count(token))
            if context_len and (tokens := tokens + image.tokens) > context_len:
                raise prompt_too_long(f"at least {tokens} tokens of images", context_len)
            yield image

    def _content(self, item: object) -> bytes:
        if isinstance(item, str):
            return self._sources.read(item)
        if isinstance(item, bytes):
            self._sources.check_size(len(item))
            return item
        from engine.runtime.images.decoding import as_file  # It imports Pillow.

        return as_file(item, self._settings.max_image_pixels)

    def _token_text(self, token_id: int) -> str:
        if (text := self._tokenizer.backend.id_to_token(token_id)) is None:
            raise ModelError(
                f"The tokenizer lacks the token {token_id}, which config.json names for images. "
                "Use the model's own tokenizer."
            )
        return str(text)

    def _try_options(self) -> None:
        """Only the processor can judge them, and it does so when it is given an image."""
        content = self._content(np.zeros((64, 64, 3), np.uint8))
        try:
            self.encoder.layout(hashlib.sha256(content).digest(), content)
        except EngineError as error:
            self.encoder.close()
            if isinstance(error, ConfigError | ModelError):
                raise
            raise ConfigError(f"--mm-processor-kwargs is not valid. With it: {error}") from error


def _runs(positions: NDArray[np.int32]) -> tuple[range, ...]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return tuple(range(int(run[0]), int(run[-1]) + 1) for run in runs)
