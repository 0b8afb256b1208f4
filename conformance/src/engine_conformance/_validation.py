"""Whether a value that a plugin returns is what the contract says."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from engine.contract import Capabilities, Config, DType, EngineError, Feature, Probe, Status
from engine_conformance._core import pack

# A model cannot make their arguments, or use their results, with the ops of 1.0.
_NEED_PRIMITIVES = frozenset(
    {
        Feature.ROUTED_EXPERTS,
        Feature.LATENT_ATTENTION,
        Feature.GATED_DELTA_RULE,
        Feature.SELECTIVE_SCAN,
    }
)


def mistyped(value: Any, kind: Any, path: str) -> Iterator[str]:
    """Each place where the value, or something inside it, is not of the annotated type."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        fits = any(not any(mistyped(value, option, path)) for option in args)
    elif origin is Literal:
        fits = value in args
    else:
        wanted = (int, float) if kind is float else origin or kind
        fits = kind is Any or isinstance(value, wanted)
    if not fits:
        yield f"{path} is {value!r:.80}, not {kind.__name__ if isinstance(kind, type) else kind}"
    elif origin in (tuple, frozenset):
        for index, item in enumerate(value):
            yield from mistyped(item, args[0], f"{path}[{index}]")
    elif origin is Mapping:
        for key, item in value.items():
            yield from mistyped(key, args[0], f"a key of {path}")
            yield from mistyped(item, args[1], f"{path}[{key!r}]")
    elif dataclasses.is_dataclass(kind):
        for name, hint in get_type_hints(kind).items():
            yield from mistyped(getattr(value, name, dataclasses.MISSING), hint, f"{path}.{name}")


def unsendable(value: Any, path: str) -> Iterator[str]:
    try:
        pack(value)
    except EngineError as error:
        yield f"{path} cannot be sent to a worker's process: {error.__cause__}"


def probe_faults(probe: Probe) -> Iterator[str]:
    if probe.status is Status.BROKEN:
        yield "its status is BROKEN, which only core sets"
    elif probe.status is Status.READY:
        if not probe.devices:
            yield "it is READY and lists no device"
    else:
        for field in "reason", "remedy":
            if not getattr(probe, field).strip():
                yield f"it is {probe.status.name} and gives no {field}"


def capability_faults(capabilities: Capabilities, config: Config) -> Iterator[str]:
    if malformed := [
        *mistyped(capabilities, Capabilities, "Capabilities"),
        *unsendable(capabilities, "Capabilities"),
    ]:
        yield from malformed
        return
    for field, known in (
        ("quantizations", ("int8", "int4")),
        ("kv_cache_dtypes", ("int8", "fp8_e4m3", "fp8_e5m2", *get_args(DType))),
    ):
        if unknown := set(getattr(capabilities, field)).difference(known):
            yield f"{field} has {min(unknown)!r}, which is none of {', '.join(known)}"
    if Feature.PRIMITIVES not in capabilities.features:
        for feature in sorted(capabilities.features & _NEED_PRIMITIVES):
            yield f"features has {feature.name} without PRIMITIVES, which it needs"
    for support in capabilities.packed:
        if not support.codes or support.group_multiple < 1:
            yield f"{support} needs codes, and a group_multiple of 1 or more"
    if not capabilities.dtypes:
        yield "dtypes is empty"
    if capabilities.block_size < 1:
        yield f"block_size is {capabilities.block_size}"
    if len(capabilities.environments) not in (0, config.world_size):
        yield f"environments has {len(capabilities.environments)} entries for one rank"
    if capabilities.static_shapes and not capabilities.buckets:
        yield "static_shapes is set and there are no buckets"
    elif capabilities.static_shapes and all(
        bucket.context_len < config.max_model_len for bucket in capabilities.buckets
    ):
        yield f"static_shapes is set and no bucket holds max_model_len, {config.max_model_len}"
    for bucket in capabilities.buckets:
        if not 1 <= bucket.query_len <= bucket.context_len:
            yield f"{bucket} needs a query_len from 1 to its context_len"
        if bucket.total_tokens is not None and capabilities.static_shapes:
            yield f"{bucket} has total_tokens, which static_shapes rules out"
        if (
            bucket.total_tokens
            and not 1 <= bucket.tokens / max(bucket.sequences, 1) <= bucket.query_len
        ):
            yield f"{bucket} needs a total_tokens from sequences to sequences * query_len"
        if not 1 <= bucket.sequences <= bucket.logit_rows:
            yield f"{bucket} needs at least one sequence, and a logit row for each"
