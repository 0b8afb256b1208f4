"""The kernels under Triton's interpreter, and compiled for GPUs that are not here."""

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
# Each tile of each family once: dtype, head size, query heads to a KV head, window and softcap.
CASES = [
    "float16:64:7",
    "bfloat16:128:4:all",
    "float16:80:1:bidirectional",
    "bfloat16:256:2:capped",
    "float32:128:4",
]
WIDE = ["bfloat16:512:8", "bfloat16:576:32:latent"]
CASES += ["bfloat16:64:8:sinks", *WIDE]
# With an FP8 cache, where a GPU is shortest of registers.
FP8 = {
    "gfx90a": "float16:128:4:fp8_e5m2",
    "gfx942": "bfloat16:576:32:latent:fp8_e4m3",
    "gfx1100": "bfloat16:256:2:capped:bidirectional:fp8_e4m3",
    "sm_89": "bfloat16:128:4:fp8_e4m3",
    "sm_90": "bfloat16:256:2:capped:bidirectional:fp8_e5m2",
}
# On AMD a cache tensor past 2 GiB gets other kernels. The first two GPUs have the same tiles, so
# between them each tile is compiled both ways.
LARGE = {"gfx90a": CASES[:1], "gfx942": CASES[1:], "gfx1100": CASES[1:2]}


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_interpreted_kernels_agree_with_torch():
    python("-m", "pytest", "-q", HERE / "kernel_checks.py", TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(architecture, tmp_path):
    script = HERE / "compile_kernels.py"
    cases = [f"{case}:large" if case in LARGE.get(architecture, ()) else case for case in CASES]
    cases.append(FP8[architecture])
    output = python(script, architecture, *cases, "rows", TRITON_CACHE_DIR=str(tmp_path))
    kernels = [json.loads(line) for line in output.splitlines()]
    names = {"_attend", "_merge", "_write_kv", "_rms_norm", "_rope", "_gated_activation"}
    assert {kernel["kernel"] for kernel in kernels} == names
    attention = [kernel for kernel in kernels if kernel["kernel"] == "_attend"]
    assert len(attention) == 2 * len(cases) + 2  # Prefill and decode, and two more for `all`.
    if architecture in LARGE:
        for kernel in attention:
            assert kernel["wide_pointers"] == kernel["case"].endswith("large"), kernel
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[architecture], kernel
        assert not kernel["tf32"], kernel
        if not kernel["case"].startswith("float32"):
            # On RDNA the queries of the smallest tile alone fill the registers at this width.
            too_wide = architecture == "gfx1100" and kernel["case"] in WIDE and kernel in attention
            assert kernel["spills"] == 0 or too_wide, kernel
            assert kernel["matrix"] == (kernel in attention), kernel


@pytest.mark.slow
def test_nothing_compiles_after_the_warm_up(tmp_path):
    counts = json.loads(python(HERE / "count_compilations.py", TRITON_CACHE_DIR=str(tmp_path)))
    # Three norms, rope, the KV write, two each of prefill, decode and merge, and the activation.
    assert counts["eager"] == {"warm": 12, "later": 0}
    assert counts["graphs"]["warm"] >= 12
    assert counts["graphs"]["later"] == 0
