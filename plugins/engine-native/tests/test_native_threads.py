import os
import time
from pathlib import Path

import pytest

from engine import LLM
from engine.contract import Host

TOPOLOGY = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}\n"
    for cpu in range(16)
}
VERSION_2 = TOPOLOGY | {"proc/self/cgroup": "0::/pods/one\n"}
VERSION_1 = TOPOLOGY | {
    "proc/self/cgroup": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "cpus", "environ", "expected"),
    [
        ({}, range(6), {}, 6),
        (TOPOLOGY, range(16), {}, 8),
        (TOPOLOGY, [0, 1, 2, 8], {}, 3),
        (TOPOLOGY, range(16), {"OMP_NUM_THREADS": "2"}, 2),
        (TOPOLOGY, range(16), {"OMP_NUM_THREADS": ""}, 8),
        (VERSION_2 | {"sys/fs/cgroup/pods/one/cpu.max": "max 100000\n"}, range(16), {}, 8),
        (VERSION_2 | {"sys/fs/cgroup/pods/one/cpu.max": "350000 100000\n"}, range(16), {}, 3),
        (VERSION_2 | {"sys/fs/cgroup/pods/cpu.max": "200000 100000\n"}, range(16), {}, 2),
        (VERSION_2 | {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, range(16), {}, 1),
        (VERSION_1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n"}, range(16), {}, 4),
        (VERSION_1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, range(16), {}, 8),
    ],
)
def test_the_number_of_threads(tmp_path, files, cpus, environ, expected):
    from engine_native._threads import thread_count

    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(Host(root=tmp_path, environ=environ), cpus) == expected


def pool_states():
    states = []
    for task in os.listdir("/proc/self/task"):
        try:
            _, name, state, *_ = Path(f"/proc/self/task/{task}/stat").read_text().split()
        except OSError:  # The thread has ended.
            continue
        states += [state] * (name == "(engine-native)")
    return states


def eventually(expected):
    for _ in range(500):
        if pool_states() == expected:
            break
        time.sleep(0.01)
    assert pool_states() == expected


def test_idle_threads_sleep_and_end_with_the_engine(llama):
    with LLM(llama, platform="native", platform_option={"threads": 4}) as llm:
        llm.generate("Hello")
        eventually(["S"] * 3)
    eventually([])
