"""The main program of the image process. It ends when its parent is gone.

One thread lays images out and another runs the tower, so that no request waits for the tower to
learn its own length.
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
from engine.runtime.images.messages import Job, Layout, receive, send
from engine.runtime.logs import log_to_stderr
from engine.text.tokenizer import Tokenizer

logger = logging.getLogger("engine.runtime.images")


@contextmanager
def _explained() -> Iterator[None]:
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


class Work:
    def __init__(self, job: Job) -> None:
        self._job, self._processing = job, threading.Lock()

    @_explained()
    def layout(self, content: bytes) -> Layout:
        processed = self._process(content)
        return Layout(processed.text, processed.grid)

    @_explained()
    def encode(self, content: bytes) -> NDArray[np.float32]:
        # Once more, since a waiting request's pixels would be many times the size of its file.
        processed = self._process(content)
        return self._job.vision.rows(self._tower.features(processed.inputs), processed.grid)

    def _process(self, content: bytes) -> Processed:
        with self._processing:
            return self._processor.process(decode(content, self._job.max_pixels))

    @cached_property
    def _processor(self) -> Processor:
        job, source = self._job, self._job.tokenizer
        tokenizer = Tokenizer(
            source.name,
            job.trust_remote_code,
            revision=source.revision,
            cache_dir=source.download_dir,
        )
        kind = job.vision.model_type
        return Processor(kind, job.repository, tokenizer.pretrained, job.processor_options)

    @cached_property
    def _tower(self) -> Tower:
        job = self._job
        config = read_config(job.repository, job.trust_remote_code, job.hf_overrides)
        return Tower(config, None if job.random_weights else job.repository)


def main(layouts: socket.socket, encodings: socket.socket) -> None:
    ignore_stop_signals()
    log_to_stderr()
    Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels takes its place.
    with suppress(EOFError, OSError):
        work = Work(receive(layouts))
        threading.Thread(target=_serve, args=(encodings, work.encode), daemon=True).start()
        _serve(layouts, work.layout)


def _serve(link: socket.socket, answer: Callable[[bytes], Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            content = receive(link)
            try:
                result = answer(content)
            except EngineError as error:
                result = error
            send(link, result)


if __name__ == "__main__":
    main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))
    os._exit(0)  # The tower may be at work, and nobody waits for its result.
