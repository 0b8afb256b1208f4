"""`engine doctor`, and the commands on a machine whose torch does not import."""

import json
import os
import subprocess
import sys

import pytest

from engine.cli import main
from engine.platforms.discovery import plugin_named

from support.hosts import Machine
from support.plugins import HAS_NATIVE, cpu_variant, install_plugin

BROKEN_TORCH = """
try:
    raise ImportError("libhccl.so: cannot open shared object file")
except ImportError as error:
    raise RuntimeError("Failed to load the backend extension: toy_npu") from error
"""


@pytest.fixture
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("host"))


@pytest.fixture
def doctor(machine, plugin_folder, monkeypatch, capsys):
    (plugin_folder / "torch.py").write_text("")  # Found only by the trial import, which it speeds.
    monkeypatch.setenv("PATH", "")
    for name in [name for name in os.environ if name.startswith(("SLURM", "PBS", "APPTAINER"))]:
        monkeypatch.delenv(name)

    def run(*flags):
        status = main(["doctor", "--sysroot", str(machine.root), *flags])
        out, error = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags else out + error

    return run


def test_a_plain_machine(doctor, plugin_folder, monkeypatch):
    install_plugin(plugin_folder, "noisy", f"print('hello')\n{cpu_variant()}")
    for name in ("HF_TOKEN", "ENGINE_API_KEY", "VLLM_API_KEY", "HF_ENDPOINT", "SLURM_JWT"):
        monkeypatch.setenv(name, "s3cret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, found = doctor("--json")
    best = "native" if HAS_NATIVE else "openvino"
    assert (status, found["selected"]) == (0, best)
    rows = {row["name"]: row for row in found["platforms"]}
    assert rows["cpu"]["status"] == "ready" and rows["cpu"]["devices"][0]["name"] == "CPU"
    assert rows["rocm"]["status"] == "absent" and "/dev/kfd" in rows["rocm"]["reason"]
    assert found["environment"]["CUDA_VISIBLE_DEVICES"] == "" and "torch" in found["versions"]
    status, text = doctor()
    assert status == 0 and "1 x CPU" in text and f"Selected: {best}" in text
    assert "s3cret" not in text + json.dumps(found)


def test_what_an_interrupted_pip_leaves_behind_is_passed_over(doctor, plugin_folder):
    (plugin_folder / "~orch-2.9.0.dist-info").mkdir()
    assert doctor()[0] == 0


def test_facts_that_are_not_text_are_shown(doctor, plugin_folder):
    body = """
    def probe(self, host):
        import pathlib
        versions = {"driver": 7, "sdk": None, "home": pathlib.Path("/opt")}
        devices = (Device(name="Toy", architecture=90),)
        return Probe(status=Status.READY, devices=devices, versions=versions)
    """
    install_plugin(plugin_folder, "toy", cpu_variant(body))
    status, text = doctor("--platform", "toy")
    assert status == 0 and "driver 7, sdk None, home /opt" in text and "Toy (90)" in text
    assert doctor("--json", "--platform", "toy")[1]["platforms"][0]["versions"]["driver"] == "7"


def test_a_container_on_a_login_node(doctor, machine):
    machine.write("/.singularity.d/runscript")
    status, text = doctor()
    assert status == 1
    for words in ("Selected: none", "sbatch --gres=gpu:1", "--rocm", "--platform cpu"):
        assert words in text
    assert doctor("--json")[1]["selected"] is None
    status, found = doctor("--json", "--platform", "cpu")
    assert (status, found["selected"], len(found["platforms"])) == (0, "cpu", 1)


def test_two_vendors_hardware_is_all_reported(doctor, machine):
    machine.pci("1002", "74a1", "120000").pci("10de", "2330", "030200", bus=2)
    status, text = doctor()
    assert status == 1 and "cuda, rocm cannot be used" in text and "--platform" in text


def test_hardware_without_its_plugin(doctor, machine, monkeypatch):
    only_cpu = {"cpu": plugin_named("cpu")}
    monkeypatch.setattr("engine.platforms.report.installed_plugins", lambda: only_cpu)
    machine.write("/dev/neuron0")
    status, found = doctor("--json")
    row = found["platforms"][-1]
    assert (status, row["name"], row["status"]) == (0, "neuron", "not-installed")
    assert "pip install . ./plugins/engine-neuron" in row["remedy"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--platform", "tpu"), "Use one of: "), (("--sysroot", "/no/such"), "must be a folder")],
)
def test_wrong_flags(doctor, flags, message):
    status, text = doctor(*flags)
    assert status == 1 and message in text


@pytest.mark.parametrize(
    "command",
    [
        ["doctor"],
        ["generate", "no-such-model", "--prompt", "Hi"],
        pytest.param(["serve", "no-such-model", "--port", "0"], marks=pytest.mark.slow),
    ],
    ids=lambda command: command[0],
)
def test_a_torch_that_does_not_import(tmp_path, command):
    install_plugin(tmp_path, "toy", "", distribution="toy-npu")
    entry_points = tmp_path / "toy_npu-0.3.dist-info" / "entry_points.txt"
    entry_points.write_text("[torch.backends]\ntoy_npu = toy_npu:load\n")
    (tmp_path / "torch.py").write_text(BROKEN_TORCH)
    done = subprocess.run(
        [sys.executable, "-m", "engine", *command, "--platform", "cpu"],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    text = done.stdout + done.stderr
    assert done.returncode == 1 and "Traceback" not in text, text
    assert "caused by ImportError: libhccl.so" in text and "pip uninstall toy-npu" in text
