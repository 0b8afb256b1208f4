"""The part of `engine doctor` that is about a model."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from engine._settings import Settings
from engine.contract import EngineError, Host
from engine.platforms.host_memory import host_memory
from engine.platforms.imports import import_error
from engine.platforms.selection import Selection
from engine.runtime.memory.forecast import Forecast, forecast
from engine.runtime.memory.messages import size
from engine.runtime.memory.planner import Planner
from engine.runtime.startup.model_reader import ModelReader


def model_report(
    host: Host,
    selection: Selection | None,
    settings: Settings,
    device_bytes: int | None,
    command_with: Callable[[Mapping[str, Any]], str],
) -> dict[str, Any]:
    result = _forecast(host, selection, settings, device_bytes)
    return {
        "name": settings.model,
        "fits": result.fits,
        "problem": result.problem,
        "estimate": result.figures,
        "warnings": result.warnings,
        "command": result.remedy and command_with(result.remedy.changes),
        "command_max_model_len": result.remedy and result.remedy.plan.max_model_len,
    }


def _forecast(
    host: Host, selection: Selection | None, settings: Settings, device_bytes: int | None
) -> Forecast:
    if selection is None:
        return Forecast(fits=None, problem="No platform's devices are known. See above for why.")
    memory = host_memory(host)
    # Reading a configuration imports torch, which would fail at a vendor's SDK that is not set up.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        reader = ModelReader(settings, host.packages, on_miss=lambda: None, preview=True)
        planner = Planner(selection, reader.definition()[0], reader, memory, device_bytes)
        return forecast(planner, settings)
    except EngineError as error:
        return Forecast(problem=str(error))
    except Exception:
        if reason := import_error(host, "torch", {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}):
            return Forecast(
                fits=None, problem=f"Reading a configuration needs torch, and {reason}."
            )
        raise


def model_lines(result: Mapping[str, Any], ready: bool) -> Iterator[str]:
    yield f"\nModel {result['name']}"
    if result["estimate"]:
        yield from (
            f"  {key}: {value}" for key, value in _estimate_rows(result["estimate"]).items()
        )
    yield from (f"  warning: {warning}" for warning in result["warnings"])
    fits = "It fits." if ready else "It will fit, once the platform is fixed as shown above."
    verdicts = {True: fits, None: "Whether it fits is not known.", False: "It will not start."}
    yield f"\n{verdicts[result['fits']]} {result['problem'] or ''}".rstrip()
    if result["command"]:
        yield f"This fits, with a context of {result['command_max_model_len']:,} tokens:"
        yield f"  {result['command']}"


def _estimate_rows(figures: Mapping[str, Any]) -> dict[str, str]:
    ranks = figures["tensor_parallel_size"] * figures["data_parallel_size"]
    request = size(figures["request_bytes"])
    each = f" on each of {ranks} devices" if ranks > 1 else ""
    quantized = f", quantized to {figures['quantization']}" if figures["quantization"] else ""
    memory, cache = "not known", f"at least {request}{each}"
    context = f"{figures['max_model_len']:,} tokens, whose cache takes {request}"
    if figures["usable_bytes"] is not None:
        total, usable = size(figures["device_bytes"] or 0), size(figures["usable_bytes"])
        memory = f"{usable} usable{each}, of {total}"
    if figures["cache_bytes"]:
        cache = f"{size(figures['cache_bytes'])}{each}, for {figures['cache_tokens']:,} tokens"
    rows = {
        "platform": f"{figures['platform']}, in {figures['dtype']}{quantized}",
        "rung": f"{figures['rung']} for {figures['architecture']}: {figures['rung_meaning']}",
        "task": figures["task"] + (", from text and images" if figures["takes_images"] else ""),
        "memory": memory,
        "weights": size(figures["weight_bytes"]) + each,
        "steps and runtime": size(figures["working_bytes"]) + each,
        "KV cache": f"{cache}, in {figures['kv_cache_dtype']}",
        "context": context,
    }
    if figures["concurrency"]:
        rows["concurrency"] = f"{figures['concurrency']} of that length, and more of shorter ones"
    return rows | {"graphs to compile": _graphs(figures["graphs"])}


def _graphs(buckets: list[Mapping[str, int]]) -> str:
    if not buckets:
        return "none of a fixed shape"
    kinds = Counter("decode" if bucket["query_len"] == 1 else "prefill" for bucket in buckets)
    contexts = sorted({bucket["context_len"] for bucket in buckets})
    counts = " and ".join(f"{count} {kind}" for kind, count in kinds.items())
    return f"{counts}, for contexts up to {' / '.join(f'{length:,}' for length in contexts)}"
