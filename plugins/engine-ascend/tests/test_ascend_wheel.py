"""The plugin's calls against the published torch-npu wheels, which are never installed."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2.10.0.post4", "2.13.0"])
def test_every_call_fits_the_wheel(release, configure, tmp_path):
    # Any machine can read this build, whatever its own platform and Python.
    build = ["--platform=manylinux_2_28_x86_64", "--python-version=3.11", "--only-binary=:all:"]
    download = ["pip", "download", "--no-deps", *build, f"torch-npu=={release}"]
    subprocess.run([sys.executable, "-m", *download], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    configs = [
        configure({}, {"head_size": 192}, dtype=dtype, graphs=True)
        for dtype in ("float16", "bfloat16")
    ]
    # In a process of its own, since the vendor's shape functions also replace some of torch's.
    checked = subprocess.run(
        [sys.executable, Path(__file__).with_name("ascend_wheel_check.py"), wheel],
        input=pickle.dumps(configs),
        stdout=subprocess.PIPE,
        check=True,
    )
    report = json.loads(checked.stdout.splitlines()[-1])
    assert len(report["operators_in_source"]) == 6
    assert report["operators_checked"] == report["operators_in_source"]
    assert {"set_device", "mem_get_info", "graph"} <= set(report["runtime_in_source"])
    assert set(report["runtime_in_source"]) <= set(report["runtime_checked"])
    assert {"NPUGraph.update", "Event.record"} <= set(report["runtime_checked"])
    assert report["wrong_calls_caught"] == 4
