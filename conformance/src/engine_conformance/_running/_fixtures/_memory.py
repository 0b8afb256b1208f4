"""Measures the memory that a worker holds, by walking the objects that it refers to."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness

_KIT = "engine_conformance"


def held_bytes(harness: Harness, driver: WorkerDriver) -> int:
    """The bytes of all arrays that are reachable from the worker or the plugin's modules."""
    roots = harness.under_test.roots
    own = {
        name: module
        for name, module in list(sys.modules.items())
        if (file := vars(module).get("__file__") if isinstance(module, ModuleType) else None)
        and any(map(Path(file).is_relative_to, roots))
    }
    pending: list[Any] = [driver.worker, *map(vars, own.values())]
    seen, buffers = {id(sys.modules), id(vars(sys.modules["builtins"]))}, {}
    keep = []  # An id must not come free while it is in `seen`.
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        keep.append(item)
        if (buffer := _buffer(item)) is not None:
            buffers[buffer[0]] = buffer[1]
        else:
            pending += _referents(item, own)
    return sum(buffers.values())


def _referents(item: Any, own: dict[str, ModuleType]) -> Iterator[Any]:
    """Stops at others' modules and classes and at the kit, which reach the whole process."""
    if isinstance(item, FunctionType):
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__)
    elif isinstance(item, type):
        if item.__module__ in own:
            yield from vars(item).values()
    elif isinstance(item, dict) and "__builtins__" in item:
        if item.get("__name__") in own:
            yield from item.values()
    elif not isinstance(item, ModuleType) and not type(item).__module__.startswith(_KIT):
        yield from gc.get_referents(item)


def _buffer(item: Any) -> tuple[int, int] | None:
    """The address and size of an array's memory. A view counts as the array that it views."""
    import torch

    if type(item) is torch.Tensor:
        with suppress(RuntimeError):  # A lazy device's tensors have no storage.
            storage = item.untyped_storage()
            return storage.data_ptr() or id(item), storage.nbytes()
    if isinstance(item, np.ndarray):
        while isinstance(item.base, np.ndarray):
            item = item.base
        return item.__array_interface__["data"][0], item.nbytes
    if hasattr(type(item), "nbytes") and hasattr(type(item), "shape"):
        with suppress(Exception):  # As for an array that was donated.
            return id(item), int(item.nbytes)
    return None
