"""Several ranks: what is refused, where they run, and how they end."""

import importlib.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from engine import LLM, EngineDeadError, EngineError

from support.families import PROMPT, SCORED
from support.plugins import cpu_variant, install_plugin

TWO_HOSTS = Path(__file__).parents[2] / "benchmarks/two_hosts.py"


def workers():
    children = psutil.Process().children()
    return {child for child in children if "executors.child" in " ".join(child.cmdline())}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 3}, "3 does not divide.*4 attention heads.*one of: 1, 2, 4"),
        ({"distributed_executor_backend": "uni"}, "a process for each rank"),
        ({"platform": "lone"}, "lone cannot split a model"),
        ({"platform": "card"}, "2 needs as many devices, and the platform card has 1"),
    ],
)
def test_what_cannot_be_split_is_refused(tiny_model, plugin_folder, settings, message):
    lone = """
    def capabilities(self, *asked):
        return replace(super().capabilities(*asked), features=frozenset())
    """
    install_plugin(plugin_folder, "lone", cpu_variant(lone))
    install_plugin(plugin_folder, "card", cpu_variant("accelerator = True"))
    before = workers()
    with pytest.raises(EngineError, match=message):
        LLM(tiny_model, **{"platform": "cpu", "tensor_parallel_size": 2} | settings)
    assert workers() == before


@pytest.mark.slow
def test_ranks_stay_on_loopback_and_fail_together(tiny_model):
    before = workers()
    with LLM(tiny_model, platform="cpu", tensor_parallel_size=2) as llm:
        llm.generate(PROMPT, SCORED)
        ranks = sorted(workers() - before, key=lambda rank: rank.pid)
        assert {link.laddr.ip for rank in ranks for link in rank.net_connections()} == {"127.0.0.1"}
        for rank in ranks:
            mapped = " ".join(item.path for item in rank.memory_maps())
            assert "libtorch" in mapped and "/tokenizers/" not in mapped
            rank.terminate()  # It is for the parent to end a rank.
        assert len(llm.generate(PROMPT, SCORED)[0].outputs[0].token_ids) == 4
        ranks[0].send_signal(signal.SIGSTOP)
        ranks[1].kill()
        with pytest.raises(EngineDeadError, match="killed by signal 9"):
            llm.generate(PROMPT, SCORED)
        llm._engine.loop._thread.join(60)
        assert workers() == before  # With no call of close().


@pytest.fixture
def _ray_in_namespaces():
    """Ray reports its use even when told not to, so it never runs where there is a route out."""
    if os.geteuid() or not shutil.which("ip") or not importlib.util.find_spec("ray"):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Ray is NOT tested: that needs root, `ip` (iproute2) and the ray package")


@pytest.mark.slow
@pytest.mark.usefixtures("_ray_in_namespaces")
def test_two_ray_hosts_match_one_rank_and_fail_when_cut(tiny_model):
    done = subprocess.run([sys.executable, TWO_HOSTS, tiny_model], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "exit status" in done.stdout


ON_ONE_HOST = """
import os, sys, time
import psutil, pytest
from engine import LLM, ConfigError, EngineDeadError
from support.families import PROMPT, SCORED
from support.models import assert_matches, load_reference

def on_ray(ranks):
    return LLM(sys.argv[1], platform="cpu", tensor_parallel_size=ranks,
               distributed_executor_backend="ray")

with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="Cannot join"):
    patch.setenv("RAY_ADDRESS", "local")
    on_ray(2)
with pytest.raises(ConfigError, match="needs 4 of the resource CPU, and the Ray cluster has 2"):
    on_ray(4)
with on_ray(2) as llm:
    assert_matches(load_reference(sys.argv[1]), llm.generate(PROMPT, SCORED)[0], 1e-3)
    actor = llm._engine.loop._executor._ranks[1]._actor
    os.kill(actor.__ray_call__.remote(lambda _: os.getpid()).future().result(), 9)
    while llm._engine.loop.death is None:  # It is noticed with no request running.
        time.sleep(0.1)
    with pytest.raises(EngineDeadError, match="Rank 1 on .* has died"):
        llm.generate(PROMPT, SCORED)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("_ray_in_namespaces")
def test_two_ranks_on_one_ray_host(tiny_model):
    script = runpy.run_path(str(TWO_HOSTS))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, script["two_hosts"]() as (host, _):
        script["start_ray"](host, script["ADDRESSES"][0], 2, folder)
        command = script["inside"](host, sys.executable, "-c", ON_ONE_HOST, tiny_model)
        done = subprocess.run(
            **command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=500
        )
    assert done.returncode == 0, done.stdout + done.stderr
