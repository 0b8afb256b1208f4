"""The probe, what is refused, and what importing the plugin does to a process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import engine_openvino
from engine.contract import Host, LayerSpec, Status, Unsupported

# An audit hook stops each attempt before it leaves the process, also in a thread. A child process
# would escape it, so starting one is stopped too.
WATCHED = """
import json, os, sys, threading
attempts = []
def block(event, args):
    if event.startswith(("socket.", "urllib.", "subprocess.", "os.fork", "os.exec", "os.system",
                         "os.posix_spawn")):
        attempts.append(event)
        raise OSError("blocked")
sys.addaudithook(block)
{code}
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join(1)
print(json.dumps([attempts, os.environ.get("CI")]))
"""
LIGHT = """
import sys
from engine.contract import Config, Host, ModelSpec
from engine_openvino import engine_platform
platform = engine_platform()
platform.capabilities(
    platform.probe(Host(packages={"openvino": "2026.5.1", "torch": "2.13.0"})),
    ModelSpec(architecture="Tiny", vocab_size=8, hidden_size=8, layers=()),
    Config(max_model_len=8, max_num_seqs=1, max_num_batched_tokens=8, options={"device": "CPU"}),
)
print([name for name in ("torch", "openvino") if name in sys.modules])
"""


def python(code, **environment):
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=inherited | environment))


@pytest.mark.parametrize("environment", [{}, {"CI": "false"}])
def test_loading_openvino_sends_and_writes_nothing(environment, tmp_path):
    code = WATCHED.format(code="from engine_openvino._openvino import ov; ov.Core()")
    assert python(code, HOME=str(tmp_path), **environment) == [[], environment.get("CI")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "event"), [("socket.socket", "socket.__new__"), ("os.fork", "os.fork")]
)
def test_the_watch_catches_an_attempt_from_a_thread(call, event):
    code = WATCHED.format(code=f"import socket; threading.Thread(target={call}).start()")
    assert python(code) == [[event], None]


def test_only_one_module_imports_openvino():
    package = Path(engine_openvino.__file__).parent
    statement = re.compile(r"^\s*(import|from) openvino\b", re.MULTILINE)
    importers = [path.name for path in package.glob("*.py") if statement.search(path.read_text())]
    assert importers == ["_openvino.py"]


def test_probe_and_capabilities_load_no_sdk():
    assert python(LIGHT) == []


def test_probe_ranks_above_cpu_and_below_accelerators(configure):
    probe = configure().probe
    assert (probe.status, probe.priority) == (Status.READY, 10)


def test_probe_names_a_missing_package(platform):
    probe = platform.probe(Host(packages={"torch": "2.13.0"}))
    assert (probe.status, probe.remedy) == (Status.UNUSABLE, "pip install openvino")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enforce_eager": True}, "--enforce-eager"),
        ({"world_size": 2}, "several workers"),
        ({"layers": (LayerSpec(heads=1, kv_heads=1, head_size=8, scale=1, softcap=9),)}, "cap att"),
    ],
)
def test_what_cannot_run_is_refused(settings, cause, configure):
    with pytest.raises(Unsupported, match=cause):
        configure(**settings)
