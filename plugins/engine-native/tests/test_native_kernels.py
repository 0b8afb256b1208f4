"""Runs tests/csrc, which compares each instruction set's kernels with the reference."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
PLUGIN = Path(__file__).parents[1]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the host is not x86-64")


def needs(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def built(folder, **variables):
    variables |= {"NATIVE_MODULE": "OFF", "NATIVE_TESTS": "ON"}
    defines = [f"-D{name}={value}" for name, value in variables.items()]
    subprocess.run(["cmake", "-S", PLUGIN, "-B", folder, "-GNinja", *defines], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "kernel_tests"


def passed_isas(*command):
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return [line.removesuffix(": passed") for line in run.stdout.splitlines()]


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    from engine_native._kernels import supported_isas

    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    assert passed_isas(built(tmp_path, CMAKE_CXX_FLAGS=flags)) == supported_isas()


@on_x86
@needs("qemu-x86_64")
def test_one_build_on_this_cpu_and_on_emulated_older_ones(tmp_path):
    from engine_native._kernels import supported_isas

    program = built(tmp_path, CMAKE_BUILD_TYPE="Release")
    assert passed_isas(program) == supported_isas()
    assert passed_isas("qemu-x86_64", "-cpu", "Haswell", program) == ["avx2", "portable"]
    assert passed_isas("qemu-x86_64", "-cpu", "Nehalem", program) == ["portable"]


@needs("qemu-aarch64", "aarch64-linux-gnu-g++")
def test_on_emulated_arm_cpus(tmp_path):
    program = built(
        tmp_path,
        CMAKE_BUILD_TYPE="Release",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
        CMAKE_EXE_LINKER_FLAGS="-static",
    )
    assert passed_isas("qemu-aarch64", "-cpu", "neoverse-n1", program) == ["neon", "portable"]
    assert passed_isas("qemu-aarch64", "-cpu", "cortex-a72", program) == ["portable"]
