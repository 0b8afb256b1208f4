"""Quantized weights and experts: interpreted, counted, and compiled for GPUs that are not here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# What one program may use.
SHARED_BYTES = {
    "gfx90a": 65536,
    "gfx942": 65536,
    "gfx1100": 65536,
    "sm_89": 101376,
    "sm_90": 232448,
}
# Each tile once for each family, in the formats that take the most registers. The first two GPUs
# have the same tiles.
TILES = ["awq:bfloat16:8b:1", "nvfp4:float16:30b:256", "int8:bfloat16:deepseek:8192"]
TILES += ["plain:bfloat16:30b:1", "plain:float16:gpt-oss:256", "plain:bfloat16:deepseek:8192"]
CASES = {name: [*TILES, "routing"] for name in SHARED_BYTES}
CASES["gfx90a"] = ["mxfp4:bfloat16:gpt-oss:8192", "fp8:float16:8b:0", "routing"]
CASES["sm_90"].append("awq32:bfloat16:8b:0")
QUICK = "each_format or reads_each_chosen"


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def records(*arguments, **environment):
    return [json.loads(line) for line in python(*arguments, **environment).splitlines()]


@pytest.mark.parametrize(
    "chosen", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.slow)], ids=["quick", "rest"]
)
def test_interpreted_kernels_agree_with_torch(chosen):
    python("-m", "pytest", "-q", HERE / "weight_checks.py", "-k", chosen, TRITON_INTERPRET="1")


def test_no_step_waits_for_the_host_or_loops_or_compiles_after_the_warm_up():
    steps = records(HERE / "count_launches.py")
    assert {step["tokens"] for step in steps} >= {1, 256, 8191, 8192}
    for step in steps:
        layer, tokens = step["layer"], step["tokens"]
        # Routing, its sort, two products with the activation between them, and the weighted sum.
        if (layer, tokens) == ("30b", 1):
            assert step["launches"] == 6
        assert step["launches"] <= 8, step
        if tokens == 1:
            assert step["compiled"] > 0 and min(step["programs"]) >= 192, step
        # The warm-up runs each power of two.
        assert step["compiled"] == 0 or tokens.bit_count() == 1, step
        if layer == "8b-awq":
            assert bool(step["programs"]) == (tokens <= 256), step


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_the_kernels_compile_and_fit(architecture, tmp_path):
    cases = CASES[architecture]
    script = HERE / "compile_weights.py"
    kernels = records(script, architecture, *cases, TRITON_CACHE_DIR=str(tmp_path))
    assert {kernel["case"] for kernel in kernels} == set(cases)
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[architecture], kernel
        assert kernel["spills"] == 0 and not kernel["ftz"], kernel
        assert kernel["matrix"] == (kernel["kernel"] == "_linear"), kernel


@pytest.mark.slow
def test_the_benchmark_runs_in_simulation():
    benchmark = HERE.parents[2] / "benchmarks" / "gpu"
    parts = "attention", "generation", "experts", "quantized", "prefill", "sampling"
    output = python(benchmark, "--simulate", "--rounds", "1", "--only", *parts)
    assert output.count("SIMULATED") == 1 + len(parts)
    assert "(flash)" in output
    assert output.count("| simulated |") == 7
    assert "| met |" not in output
