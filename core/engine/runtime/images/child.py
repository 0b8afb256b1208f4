"""The main program of the image process. It ends when its parent is gone.

One thread expands images to placeholder tokens and another runs the vision tower, so that no
request waits for the tower just to learn its prompt's length.
"""

import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from engine.contract import EngineError
from engine.models.config import read_config
from engine.models.towers.processor import Processed, Processor
from engine.models.towers.tower import Tower
from engine.runtime.child_process import ignore_stop_signals
from engine.runtime.images.decoding import decode
from engine.runtime.images.messages import ImageConfig, Layout, receive, send
from engine.runtime.logs import log_to_stderr
from engine.text.tokenizer import Tokenizer

logger = logging.getLogger("engine.runtime.images")


@contextmanager
def _as_engine_error() -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except Exception as error:
        logger.exception("An image could not be processed.")
        raise EngineError(
            f"An image could not be processed ({type(error).__name__}: {error}). "
            "The log has the details."
        ) from error


class ImageWorker:
    def __init__(self, config: ImageConfig) -> None:
        self._config, self._processing = config, threading.Lock()

    @_as_engine_error()
    def layout(self, content: bytes) -> Layout:
        processed = self._process(content)
        return Layout(processed.text, processed.grid)

    @_as_engine_error()
    def encode(self, content: bytes) -> NDArray[np.float32]:
        # Processed again, since a waiting request's pixels are many times the size of its file.
        processed = self._process(content)
        return self._config.vision.rows(self._tower.features(processed.inputs), processed.grid)

    def _process(self, content: bytes) -> Processed:
        with self._processing:
            return self._processor.process(decode(content, self._config.max_pixels))

    @cached_property
    def _processor(self) -> Processor:
        config, source = self._config, self._config.tokenizer
        tokenizer = Tokenizer(
            source.name,
            config.trust_remote_code,
            revision=source.revision,
            cache_dir=source.download_dir,
        )
        kind = config.vision.model_type
        return Processor(kind, config.repository, tokenizer.pretrained, config.processor_options)

    @cached_property
    def _tower(self) -> Tower:
        config = self._config
        hf_config = read_config(config.repository, config.trust_remote_code, config.hf_overrides)
        return Tower(hf_config, None if config.random_weights else config.repository)


def main(layouts: socket.socket, encodings: socket.socket) -> None:
    ignore_stop_signals()
    log_to_stderr()
    Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels takes its place.
    with suppress(EOFError, OSError):
        work = ImageWorker(receive(layouts))
        threading.Thread(target=_serve, args=(encodings, work.encode), daemon=True).start()
        _serve(layouts, work.layout)


def _serve(link: socket.socket, handle: Callable[[bytes], Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            content = receive(link)
            try:
                result = handle(content)
            except EngineError as error:
                result = error
            send(link, result)


if __name__ == "__main__":
    main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))
    os._exit(0)  # The tower may be at work, and nobody waits for its result.
