"""Gets images' layouts and embeddings from the image process, and caches them."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.contract import EngineError
from engine.runtime.images.messages import ImageConfig, Layout
from engine.runtime.images.process import ImageProcess

Rows = NDArray[np.float32]
Value = TypeVar("Value")

_LAYOUT_CHARACTERS = 16 << 20


class Encoder:
    def __init__(self, config: ImageConfig, cache_bytes: int) -> None:
        self._process = ImageProcess(config)
        self._layouts = _LruCache[Layout](_LAYOUT_CHARACTERS, lambda layout: len(layout.text))
        self._rows = _LruCache[Rows](cache_bytes, lambda rows: rows.nbytes)
        self._queue: SimpleQueue[tuple[Future[Rows], bytes, bytes, int] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="engine-images", daemon=True).start()

    def layout(self, digest: bytes, content: bytes) -> Layout:
        if (layout := self._layouts.get(digest)) is None:
            self._layouts.put(digest, layout := self._process.layout(content))
        return layout

    def encode(self, digest: bytes, content: bytes, tokens: int) -> Future[Rows]:
        future: Future[Rows] = Future()
        if (rows := self._rows.get(digest)) is None:
            self._queue.put((future, digest, content, tokens))
        else:
            future.set_result(rows)
        return future

    def close(self) -> None:
        self._process.close()
        self._queue.put(None)
        self._rows.clear()

    def _work(self) -> None:
        for future, digest, content, tokens in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._encoded(digest, content, tokens))
                except EngineError as error:
                    future.set_exception(error)
                except Exception as error:  # Such as a process that cannot start.
                    future.set_exception(EngineError(f"An image could not be encoded: {error!r}"))

    def _encoded(self, digest: bytes, content: bytes, tokens: int) -> Rows:
        if (rows := self._rows.get(digest)) is None:  # Else it was in the queue twice.
            if len(rows := self._process.encode(content)) != tokens:
                raise EngineError(
                    f"The vision tower made {len(rows)} embeddings for {tokens} tokens. Check "
                    "--mm-processor-kwargs, and that processor_config.json is this model's."
                )
            self._rows.put(digest, rows)
        return rows


class _LruCache(Generic[Value]):
    """Bounded by the total `size` of its values."""

    def __init__(self, capacity: int, size: Callable[[Value], int]) -> None:
        self._capacity, self._size, self._used = capacity, size, 0
        self._values: OrderedDict[bytes, Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: bytes, value: Value) -> None:
        with self._lock:
            if key not in self._values and self._size(value) <= self._capacity:
                self._values[key] = value
                self._used += self._size(value)
            while self._used > self._capacity:
                self._used -= self._size(self._values.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._used = 0
