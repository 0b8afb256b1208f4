"""What each replica gets of the devices, cores and memory, and the order in which they load."""

import json
import os
from concurrent.futures import Future
from functools import partial

import psutil
import pytest

from engine import LLM, EngineError, SamplingParams
from engine._settings import Settings
from engine.cli import main
from engine.platforms.cores import core_shares
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.executors.devices import rank_configs, visibility_variables
from engine.runtime.executors.rank import Job
from engine.runtime.executors.replica import PlacedRank, load
from engine.runtime.startup.planning import plan_worker
from engine.sdk import _host_memory

from support import hosts
from support.families import definition_of
from support.hosts import Machine
from support.plugins import NATIVE, cpu_variant, install_frozen_numpy, install_plugin

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
INF2 = partial(hosts.neuron_host, chip="Inferentia2")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8B")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return str(folder)


@pytest.fixture
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("host"))


@pytest.fixture
def doctor(machine, llama, capsys, monkeypatch):
    monkeypatch.setattr("engine.cli.doctor.this_host", lambda root: machine.host)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")  # So that it is put back.

    def run(flags):
        main(["doctor", "--json", llama, *flags.split()])
        return json.loads(capsys.readouterr().out)["model"]

    return run


def placed(machine, llama):
    """The ranks of three replicas of two."""
    selection = select_platform(machine.host)
    settings = Settings(model=llama, tensor_parallel_size=2, data_parallel_size=3)
    config = plan_worker(settings, selection, definition_of(llama))
    return [
        own for replica in range(3) for own in rank_configs(selection.platform, config, replica)
    ]


@pytest.mark.parametrize("equip", [hosts.h100_host, hosts.mi300x_host, hosts.atlas_a2_host])
def test_each_rank_has_a_card_of_its_own(machine, llama, equip):
    configs = placed(equip(machine, 8), llama)
    assert [(own.rank, own.device_index) for own in configs] == [(n % 2, n) for n in range(6)]
    assert all(len(own.probe.devices) == 8 for own in configs)


def test_variables_that_name_devices_name_each_replicas_own(machine, llama):
    configs = placed(INF2(machine, count=4), llama)
    cores = [own.capabilities.environments[own.rank]["NEURON_RT_VISIBLE_CORES"] for own in configs]
    assert cores == list("012345")
    assert [own.device_index for own in configs] == [0, 1] * 3


@pytest.mark.parametrize("equip", [hosts.h100_host, hosts.mi300x_host, hosts.atlas_a2_host, INF2])
def test_only_the_variables_that_choose_devices_are_left_to_ray(machine, llama, equip):
    host = equip(machine, count=4).host
    selection, settings = select_platform(host), Settings(model=llama, tensor_parallel_size=2)
    config = plan_worker(settings, selection, definition_of(llama))
    wanted = {name for own in config.capabilities.environments for name in own if "VISIBLE" in name}
    assert bool(wanted) == (equip is INF2)
    assert visibility_variables(selection.platform, config, host) == wanted


def test_doctor_counts_the_devices_of_all_replicas(machine, doctor):
    INF2(machine, count=4)
    refused = doctor("-tp 2 -dp 5")
    assert "needs 10 devices, and the platform neuron has 8" in refused["problem"]
    assert refused["command"].endswith("--data-parallel-size 4")
    # One core does not hold the model, so there is room for half as many.
    assert doctor("-dp 8")["command"].endswith("--data-parallel-size 4 --tensor-parallel-size 2")


@pytest.mark.parametrize("platform", ["cpu", NATIVE])
def test_doctor_counts_the_host_memory_of_all_replicas(machine, doctor, platform):
    hosts.cpu_host(machine, 28)
    flags = f"--platform {platform} --dtype {'bfloat16' if platform == 'cpu' else 'auto'}"
    one, two = doctor(flags), doctor(f"{flags} -dp 2")
    assert one["fits"] and one["estimate"]["usable_bytes"] == 28 << 30
    if platform == "native":  # Its replicas map one file of weights.
        weights = two["estimate"]["weight_bytes"]
        assert two["fits"] and two["estimate"]["usable_bytes"] == ((28 << 30) + weights) // 2
    else:
        assert "each of 2 replicas" in two["problem"] and "14.0 GiB free" in two["problem"]
        assert two["command"].endswith("--data-parallel-size 1")


def test_a_container_counts_what_other_replicas_hold(machine):
    machine.write("/sys/fs/cgroup/memory.max", f"{(1 << 40) + 1000}\n")
    machine.write("/sys/fs/cgroup/memory.stat", f"anon {1 << 40}\nfile 7\nanon_thp 9\n")
    assert _host_memory._available_bytes(mapped_bytes=100, host=machine.host) == 900


def test_replicas_get_whole_cores_of_one_socket(machine):
    for cpu in range(16):  # Sockets take turns, and cpu 8 is the second thread of cpu 0.
        folder = f"/sys/devices/system/cpu/cpu{cpu}/topology"
        machine.write(f"{folder}/physical_package_id", f"{cpu % 2}\n")
        machine.write(f"{folder}/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}\n")

    def shares(count, cpus=range(16)):
        return [(sorted(own.cpus), own.cores) for own in core_shares(count, cpus, machine.host)]

    assert shares(2) == [([*range(0, 16, 2)], 4), ([*range(1, 16, 2)], 4)]
    assert [cores for _, cores in shares(3)] == [2, 3, 3]
    assert shares(2, [0, 8]) == [([0], 1), ([8], 1)]
    machine.write("/sys/fs/cgroup/cpu.max", "400000 100000\n")
    assert [cores for _, cores in shares(2)] == [2, 2]


def test_one_replica_loads_ahead_of_those_that_share_its_compile_cache(llama):
    definition, events = definition_of(llama), []
    config = plan_worker(Settings(model=llama), select_platform(this_host(), "cpu"), definition)
    job = Job(platform="cpu", config=config, definition=definition, weights=None)

    class Loading(Future):
        def call(self, _, job):
            events.append(f"start {self.name} with {job.config.memory_utilization:.2f}")
            self.set_result(None)
            return self

        def result(self, timeout=None):
            events.append("wait")

    replicas = []
    for name in ("a0", "a1", "b2", "b3", "c4", "a5"):
        replicas.append([PlacedRank(handle := Loading(), job, name[0])])
        handle.name = name
    load(replicas, share_memory=True)
    assert events == [
        *("start a0 with 0.30", "wait"),
        *("start b2 with 0.45", "start c4 with 0.90", "wait", "wait"),
        *("start a1 with 0.30", "start b3 with 0.45", "start a5 with 0.30", *["wait"] * 3),
    ]


FIXED_CARDS = """
accelerator = True
def probe(self, host):
    cards = tuple(Device(name="card", index=int(n)) for n in host.environ.get("X_CARDS", "01"))
    return replace(super().probe(host), devices=cards)
def capabilities(self, *asked):
    return replace(super().capabilities(*asked), environments=({"A_LEVEL": "0", "X_CARDS": "0"},))
"""
OWN_CHOICE = """
def refine_memory_estimate(self, config, plain):
    return replace(plain, on_host=False, device_bytes=None)
"""


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ("pass", {"distributed_executor_backend": "uni"}, "a process for each replica"),
        ("pass", {"data_parallel_size": 10**9}, "needs a CPU for each replica"),
        ("accelerator = True", {}, "size 2 needs as many devices, and the platform odd has 1"),
        (FIXED_CARDS, {}, "the same devices, through X_CARDS"),
        (OWN_CHOICE, {}, "one device of its own choice"),
    ],
    ids=["uni", "cores", "cards", "fixed cards", "own choice"],
)
def test_what_cannot_be_replicated_is_refused(tiny_model, plugin_folder, body, settings, message):
    install_plugin(plugin_folder, "odd", cpu_variant(body))
    with pytest.raises(EngineError, match=message):
        LLM(tiny_model, **{"platform": "odd", "data_parallel_size": 2} | settings)


@pytest.mark.slow
def test_replicas_of_a_plugin_for_1_0_match_one(tiny_model, plugin_folder, monkeypatch):
    install_frozen_numpy(plugin_folder, monkeypatch)
    prompts, params = list("abcd"), SamplingParams(seed=1, max_tokens=4)
    with LLM(tiny_model, platform="frozen-numpy") as llm:
        alone = [done.outputs for done in llm.generate(prompts, params)]
    before = set(psutil.Process().children())
    with LLM(tiny_model, platform="frozen-numpy", data_parallel_size=2) as llm:
        assert [done.outputs for done in llm.generate(prompts, params)] == alone
        first, second = (set(w.cpu_affinity()) for w in set(psutil.Process().children()) - before)
        assert first.isdisjoint(second) and first | second == os.sched_getaffinity(0)
    assert set(psutil.Process().children()) == before
