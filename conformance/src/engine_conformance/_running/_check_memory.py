"""Checks of the memory that a worker holds, and of what its platform says that it will."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from engine.contract import Feature, MemoryEstimate, SupportsMemoryEstimate
from engine_conformance._core import plain_estimate
from engine_conformance._running import _feature_parts as feature_parts
from engine_conformance._running._bench import Bench
from engine_conformance._running._check_worker import plain_model
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import Synthetic, attention_part
from engine_conformance._running._verdicts import Skipped, noting, require
from engine_conformance._values import mistyped

_SLACK = 1.05
_ROUNDS, _STEPS = 3, 40
_KIT = "engine_conformance"


def cache_size(bench: Bench) -> None:
    unseen = []
    for model, settings in _variants(bench):
        rig, budget = bench.loaded(model, **settings)
        # So large that what warm-up keeps beside it is small.
        sizes = (budget.block_bytes, *budget.group_block_bytes, budget.slot_bytes)
        share = min(budget.free_bytes, 1 << 27) // len(sizes)
        counts = [max(rig.num_blocks, share // size) if size else 0 for size in sizes]
        rig.num_blocks, rig.group_blocks, rig.num_slots = counts[0], (*counts[1:-1],), counts[-1]
        before = held_bytes(bench, rig)
        rig.allocate()
        taken, declared = held_bytes(bench, rig) - before, int(np.dot(sizes, counts))
        with noting(f"That is with {settings or 'the default settings'}, and {budget}."):
            require(
                taken <= _SLACK * declared + (1 << 22),
                f"`allocate` takes the {declared:,} bytes that `load` declared for this cache",
                f"{taken:,} bytes, which is {taken / declared:.2f} times as many",
            )
        if taken < 0.9 * declared:
            unseen.append(max(0, taken) / declared)
    bench.close()
    if unseen:
        raise Skipped(f"the kit finds only {min(unseen):.0%} of the cache in the worker's arrays")


def no_leak(bench: Bench) -> None:
    """Equal steps, until any pool or ring of buffers is full."""
    rig, budget = bench.loaded(plain_model(bench))
    before = held_bytes(bench, rig)
    rig.allocate()
    held = []
    for _ in range(_ROUNDS):
        for _ in range(_STEPS // 2):
            rig.free_blocks()
            rig.generate([rig.text(3)], decodes=1)
        held.append(held_bytes(bench, rig))
    growth = int(np.diff(held).min())
    require(
        growth <= 0,
        "the worker holds no more memory after more steps",
        f"a leak: its arrays grow by {growth / _STEPS:,.0f} bytes a step",
    )
    if held[-1] - before < 0.9 * budget.block_bytes * rig.num_blocks:
        raise Skipped("the kit does not find the cache in the worker's arrays, and so no leak")


def estimate(bench: Bench) -> None:
    """Core refuses models by it, so it must not be above what the worker then declares."""
    platform = bench.subject.platform
    if not isinstance(platform, SupportsMemoryEstimate):
        raise Skipped("the platform does not have SupportsMemoryEstimate")
    for model, settings in _variants(bench):
        rig, budget = bench.loaded(model, **settings)
        plain = plain_estimate(rig.config, (), platform.accelerator, None)
        found = platform.refine_memory_estimate(rig.config, plain)
        faults = list(mistyped(found, MemoryEstimate, "the estimate"))
        require(not faults, "a MemoryEstimate", "\n".join(faults))
        require(len(found.block_bytes) == len(model.spec.layers), "bytes for each layer", found)
        for name, estimated, declared in (
            ("block", sum(found.block_bytes), budget.block_bytes + sum(budget.group_block_bytes)),
            ("slot", found.slot_bytes, budget.slot_bytes),
        ):
            require(
                estimated <= declared,
                f"at most the {declared:,} bytes a {name} that `load` declares",
                f"{estimated:,}, with {settings or 'the default settings'}",
            )


def _variants(bench: Bench) -> list[tuple[Synthetic, dict[str, Any]]]:
    """Each kind of cache, each dtype and each KV cache dtype."""
    shapes, capabilities = bench.shapes, bench.subject.capabilities()
    layers = [
        attention_part("6 heads on 2 KV heads", shapes.layer(6, 2)),
        attention_part("a window", shapes.layer(2, 2, window=7)),
        attention_part("a second window", shapes.layer(2, 2, window=7)),
    ]
    if Feature.CACHE_GROUPS in capabilities.features:
        layers = [feature_parts.in_group(part, min(i, 1)) for i, part in enumerate(layers)]
    others = [*feature_parts.LATENT[1:], *feature_parts.convs(shapes)[:1], feature_parts.SCANS[2]]
    plain = plain_model(bench)
    variants: list[tuple[Synthetic, dict[str, Any]]] = [
        (bench.models([*layers, *plain.named, *others])[0], {})
    ]
    variants += [(plain, {"dtype": dtype}) for dtype in capabilities.dtypes[1:]]
    variants += [(plain, {"kv_cache_dtype": dtype}) for dtype in capabilities.kv_cache_dtypes]
    return variants


def held_bytes(bench: Bench, rig: Rig) -> int:
    """Of all arrays that the worker, or a module of the plugin, leads to."""
    roots = bench.subject.roots
    own = {
        name: module
        for name, module in list(sys.modules.items())
        if (file := vars(module).get("__file__") if isinstance(module, ModuleType) else None)
        and any(map(Path(file).is_relative_to, roots))
    }
    pending: list[Any] = [rig.worker, *map(vars, own.values())]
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
    """But not what leads on to the whole process: others' modules and classes, and the kit."""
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
    """What tells an array's memory from others', and its bytes. Views count as their whole."""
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
