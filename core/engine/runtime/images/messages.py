"""What passes between the engine and its image process."""

import pickle
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.models.checkpoints.repository import Repository
from engine.models.layers.vision import Vision

_SIZE = struct.Struct("Q")


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    vision: Vision
    repository: Repository
    tokenizer: Repository
    random_weights: bool
    trust_remote_code: bool
    hf_overrides: Mapping[str, Any]
    processor_options: Mapping[str, Any]
    max_pixels: int


@dataclass(frozen=True)
class Layout:
    """An image within a prompt: the text of its tokens, and its grid for M-RoPE."""

    text: str
    grid: tuple[int, int] | None


def send(link: socket.socket, content: object) -> None:
    arrays: list[pickle.PickleBuffer] = []
    head = pickle.dumps(content, protocol=5, buffer_callback=arrays.append)
    link.sendall(_SIZE.pack(1 + len(arrays)))
    for piece in (memoryview(head), *(array.raw() for array in arrays)):
        link.sendall(_SIZE.pack(len(piece)))
        link.sendall(piece)


def receive(link: socket.socket) -> Any:
    """An array arrives in place, since a copy would hold the GIL, and with it the step loop."""

    def read(size: int) -> memoryview:
        rest = whole = np.empty(size, np.uint8).data
        while rest:
            if not (count := link.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return whole

    def read_size() -> int:
        return int(_SIZE.unpack(read(_SIZE.size))[0])

    head, *arrays = (read(read_size()) for _ in range(read_size()))
    return pickle.loads(head, buffers=arrays)
