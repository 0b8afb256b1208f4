"""Several ranks: what is refused, where they run, and how they end."""

import asyncio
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
from engine.runtime.executors import actor
from engine.runtime.executors.messages import pack_call

from support.families import PROMPT, SCORED
from support.plugins import HAS_NATIVE, cpu_variant, install_plugin

TWO_HOSTS = Path(__file__).parents[2] / "benchmarks/two_hosts.py"
TWO_REPLICAS = TWO_HOSTS.with_name("two_replicas.py")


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


def test_an_actor_starts_calls_in_order_however_they_arrive(monkeypatch):
    started = []
    monkeypatch.setattr(actor._RayRank, "step", lambda _, number: started.append(number))

    async def call_backwards():
        rank = actor.RankActor(None)
        await asyncio.gather(*(rank.call(n, pack_call("step", (n,))) for n in (2, 1, 0)))
        rank.close()

    asyncio.run(call_backwards())
    assert started == [0, 1, 2]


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


@pytest.mark.parametrize("backend", ["mp", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_chat_finds_its_replica_and_one_survives_the_other(tiny_model, request, backend):
    flags = ["--model", tiny_model, "--platform", "native" if HAS_NATIVE else "cpu"]
    if backend == "ray":
        request.getfixturevalue("_ray_in_namespaces")
        flags.append("--ray")
    done = subprocess.run([sys.executable, TWO_REPLICAS, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "second turns reached" in done.stdout and "the server exited" in done.stdout


ON_ONE_HOST = """
import os, sys, time
from pathlib import Path
import psutil, pytest
from engine import LLM, ConfigError, EngineDeadError, SamplingParams
from support.families import PROMPT, SCORED
from support.models import assert_matches, load_reference
from support.overlap import assert_overlap_changes_nothing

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
    assert_overlap_changes_nothing(llm, [0])
    actor = llm._engine.loop._executor._ranks[1]._actor
    os.kill(actor.__ray_call__.remote(lambda _: os.getpid()).future().result(), 9)
    while llm._engine.loop.death is None:  # It is noticed with no request running.
        time.sleep(0.1)
    with pytest.raises(EngineDeadError, match="Rank 1 on .* has died"):
        llm.generate(PROMPT, SCORED)

with LLM(sys.argv[1], platform="cards", data_parallel_size=2,
         distributed_executor_backend="ray") as llm:
    two_steps = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    assert all(len(done.outputs[0].token_ids) == 2 for done in llm.generate(["a", "b"], two_steps))
assert sorted(path.name for path in Path(sys.argv[2]).glob("took-*")) == ["took-5", "took-7"]
"""

# It notes which card a rank takes, and holds a step's result back until the next has begun.
CARDS = """
accelerator = True

def probe(self, host):
    numbers = host.environ["CUDA_VISIBLE_DEVICES"].split(",")
    cards = tuple(Device(name="card", index=int(number)) for number in numbers)
    return replace(super().probe(host), devices=cards)

def capabilities(self, *asked):
    return replace(super().capabilities(*asked), ray_resource="GPU")

def create_worker(self, config):
    from concurrent.futures import Future
    from pathlib import Path

    Path(__file__).with_name(f"took-{config.probe.devices[config.device_index].index}").touch()
    worker = super().create_worker(config)
    sample, held, results = worker.sample, Future(), []

    def late_sample(sampling):
        results.append(sample(sampling))
        if len(results) == 1:
            return held
        held.set_result(results[0].result())
        return results[1]

    worker.sample = late_sample
    return worker
"""


@pytest.mark.slow
@pytest.mark.usefixtures("_ray_in_namespaces")
def test_ranks_and_replicas_on_one_ray_host(tiny_model, tmp_path, monkeypatch):
    install_plugin(tmp_path, "cards", cpu_variant(CARDS))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    script = runpy.run_path(str(TWO_HOSTS))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, script["two_hosts"]() as (host, _):
        script["start_ray"](host, script["ADDRESSES"][0], 2, folder, "--num-gpus=2")
        command = script["inside"](host, sys.executable, "-c", ON_ONE_HOST, tiny_model, tmp_path)
        done = subprocess.run(
            **command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=500
        )
    assert done.returncode == 0, done.stdout + done.stderr
