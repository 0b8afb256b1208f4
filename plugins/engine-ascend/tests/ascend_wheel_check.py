"""Runs the worker in simulation, and holds each call to torch-npu against the wheel in argv[1].

An operator's call is repeated on meta tensors, through the wheel's schema and shape function. A
call to `torch.npu` is bound to the signature in the wheel's source.
"""

import ast
import json
import pickle
import re
import sys
import zipfile
from contextlib import suppress
from inspect import Parameter, Signature
from pathlib import Path
from unittest.mock import MagicMock

import torch
import yaml
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import engine_ascend
from engine import sdk
from engine.contract import CachePlan, ModelSource
from engine_ascend._device import NpuDevice
from engine_ascend._simulation import runtime
from engine_ascend._simulation.operators import NAMESPACE

WHEEL = zipfile.ZipFile(sys.argv[1])
LIBRARY = torch.library.Library("npu", "DEF")
operators_checked, runtime_checked = set(), set()


def read(path):
    return WHEEL.read(f"torch_npu/{path}").decode()


def register_vendor_operators():
    schemas = read("csrc/aten/npu_native_functions_by_codegen.yaml")
    for entry in yaml.load(schemas, yaml.CSafeLoader)["custom"]:
        if "Dimname" not in entry["func"]:  # torch has dropped named tensors since.
            LIBRARY.define(entry["func"])
    stub = MagicMock(get_cann_version=lambda *a, **k: "9.0.0", get_soc_version=lambda: 220)
    modules = ("", ".utils", ".utils._error_code", ".npu", ".npu.utils", ".npu._backends")
    sys.modules.update({f"torch_npu{name}": stub for name in modules})
    registrations = {"__name__": "registrations"}
    exec(read("op_plugin/meta/_meta_registrations.py"), registrations)
    return registrations


def layouts(result):
    return [(t.shape, t.dtype) for t in tree_leaves(result) if t is not None]


def described(argument):
    written = bool(argument.alias_info and argument.alias_info.is_write)
    return argument.name, str(argument.type), argument.default_value, argument.kwarg_only, written


def call_on_meta(name, *args, **kwargs):
    with _disable_current_modes():
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        return getattr(torch.ops.npu, name)(*args, **kwargs)


class CheckedOperators:
    def __getattr__(self, name):
        stand_in, real = getattr(NAMESPACE, name), getattr(torch.ops.npu, name)
        known = list(map(described, real.default._schema.arguments))
        for argument in stand_in.default._schema.arguments:
            assert described(argument) in known, (name, argument.name)

        def call(*args, **kwargs):
            result, expected = stand_in(*args, **kwargs), call_on_meta(name, *args, **kwargs)
            assert layouts(result) == layouts(expected), (name, layouts(result), layouts(expected))
            operators_checked.add(name)
            return result

        return call


def signature(function, bound=False):
    args = function.args.args[bound:]
    required = len(args) - len(function.args.defaults)
    return Signature(
        Parameter(
            a.arg,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if i < required else None,
        )
        for i, a in enumerate(args)
    )


def runtime_signatures():
    found, exported = {}, read("npu/__init__.py")
    for module in ("__init__", "utils", "memory", "npu_config", "streams", "graphs"):
        for node in ast.parse(read(f"npu/{module}.py")).body:
            if f'"{getattr(node, "name", None)}"' not in exported:
                continue
            if isinstance(node, ast.FunctionDef):
                found[node.name] = signature(node)
                continue
            for method in node.body:
                if isinstance(method, ast.FunctionDef):
                    makes = method.name in ("__new__", "__init__")
                    name = node.name if makes else f"{node.name}.{method.name}"
                    found[name] = signature(method, bound=True)
    return found


SIGNATURES = runtime_signatures()
# Simulation measures no memory, so it has no stand-ins for these.
MEMORY = {
    "reset_peak_memory_stats": lambda: None,
    "max_memory_reserved": lambda: 0,
    "memory_reserved": lambda: 0,
    "mem_get_info": lambda: (1 << 30, 1 << 30),
}


class CheckedRuntime:
    def __init__(self, target, prefix=""):
        self._target, self._prefix = target, prefix

    def __getattr__(self, attribute):
        name = self._prefix + attribute

        def call(*args, **kwargs):
            SIGNATURES[name].bind(*args, **kwargs)
            runtime_checked.add(name)
            args = [a._target if isinstance(a, CheckedRuntime) else a for a in args]
            result = (MEMORY.get(name) or getattr(self._target, attribute))(*args, **kwargs)
            if isinstance(result, runtime.NPUGraph | runtime.Event | runtime.Stream):
                return CheckedRuntime(result, f"{type(result).__name__}.")
            return result

        return call


def run_worker(config):
    def build(ops):
        def forward(token_ids, positions, logit_rows, attend):
            for index, layer in enumerate(config.model.layers):
                size, dtype = layer.head_size, ops.device.dtype
                x = torch.ones(len(token_ids), 8 * size, dtype=dtype)
                x, _ = ops.add_rms_norm(ops.rms_norm(x, x[0], 1e-5), x, x[0], 1e-5)
                q, k, v = ops.split_heads(x, (4, 2, 2), size)
                q = ops.rms_norm(q, x[0, :size], 1e-5)
                q, k = ops.rope(q, k, x[:, :128], x[:, :128])
                x = ops.gated_activation(attend(index, q, k, v), "silu")
            return ops.take_rows(x, logit_rows)

        return forward

    worker = engine_ascend.engine_platform().create_worker(config)
    worker.load(ModelSource(spec=config.model, build=build, fingerprint=""))
    worker.allocate(CachePlan(num_blocks=8))
    for query_lens in ([130, 1, 5], [1, 1, 1]):
        worker.forward(sdk.scratch_batch(query_lens, 128))
    worker._device.download({"ids": torch.ones(1)}, dict).result()
    worker.close()


def count_wrong_calls_caught():
    x, wrong = torch.ones(2, 4, 128).half(), 4
    for call in (
        lambda: call_on_meta("npu_rms_norm", x, x[0, 0], eps=1e-5),
        lambda: call_on_meta("npu_fused_infer_attention_score", x, x, x, input_layout="NTX"),
        lambda: call_on_meta("npu_fused_infer_attention_score", x[0], x, x, input_layout="TND"),
        lambda: SIGNATURES["NPUGraph.update"].bind(inputs=[]),
    ):
        with suppress(RuntimeError, TypeError):
            call()
            wrong -= 1
    return wrong


def names_in_source(pattern):
    source = "".join(path.read_text() for path in Path(engine_ascend.__file__).parent.glob("*.py"))
    return sorted(set(re.findall(pattern, source)))


if __name__ == "__main__":
    kept_alive = register_vendor_operators()
    NpuDevice.operators, NpuDevice.npu = CheckedOperators(), CheckedRuntime(runtime)
    NpuDevice.cache_bytes = lambda self, _, step: self.measured_cache_bytes(step)
    for config in pickle.load(sys.stdin.buffer):
        run_worker(config)
    report = {
        "operators_in_source": names_in_source(r"\.(npu_\w+)\("),
        "operators_checked": sorted(operators_checked),
        "runtime_in_source": names_in_source(r"\b_?npu\.(\w+)"),
        "runtime_checked": sorted(runtime_checked),
        "wrong_calls_caught": count_wrong_calls_caught(),
    }
    print(json.dumps(report))
