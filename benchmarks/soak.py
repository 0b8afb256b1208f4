"""Two servers in turn, on loopback and under a memory cap. It exits 1 unless every check holds.

On the first, many clients send mixed requests and some hang up midway; its cache must be small
enough to force preemption. The second meets the clients of soak_heavy.py. Flags that this does not
know go to `engine serve`.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from soak_heavy import CLIENTS, SILENT_CONNECTIONS, Bystander, Heavy

CONTEXT = 256
DROPPED_SHARE = 5  # One in this many.
MAX_GROWTH = 0.03
OPEN_FILES = 1024
_OPENINGS = ["Once upon a time there was a soak test. ", "Größe, 大小 and size. ", "A"]
_EXTRAS: list[dict[str, Any]] = [
    {},
    {"n": 2},
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.9, "seed": 1},
    {"frequency_penalty": 0.5},
    {"stop": ["zq", "\n\n"]},
    {"structured_outputs": {"regex": "[a-z]{4,12}"}, "ignore_eos": False},
]


def mixed_request(number: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(number)
    text = rng.choice(_OPENINGS) + str(number) * rng.randint(1, 12)
    body = {"max_tokens": rng.randint(8, 64), "ignore_eos": True, "stream": rng.random() < 0.6}
    if rng.random() < 0.5:
        messages = [{"role": "user", "content": text}]
        return "/v1/chat/completions", {**body, **rng.choice(_EXTRAS), "messages": messages}
    extra = rng.choice([*_EXTRAS, {"echo": True, "logprobs": 2}])
    return "/v1/completions", {**body, **extra, "prompt": text}


async def ask(http: httpx.AsyncClient, number: int) -> str:
    path, body = mixed_request(number)
    drops = number % DROPPED_SHARE == 0
    if drops:  # Long, so that it is still running when its client leaves.
        body |= {"max_tokens": CONTEXT // 2, "ignore_eos": True, "structured_outputs": None}
    if drops and not body["stream"]:
        with suppress(httpx.ReadTimeout):
            patience = httpx.Timeout(600, read=random.Random(number).uniform(0.01, 0.3))
            await http.post(path, json=body, timeout=patience)
        return "dropped"
    async with http.stream("POST", path, json=body) as response:
        lines = []
        async for line in response.aiter_lines():
            lines += [line.removeprefix("data: ")] if line else []
            if drops and len(lines) == 3:
                return "dropped"
    if response.status_code != 200 or (body["stream"] and lines.pop() != "[DONE]"):
        return f"failed with {response.status_code}"
    choices = [choice for line in lines for choice in json.loads(line).get("choices", ())]
    finished = sorted(choice["index"] for choice in choices if choice["finish_reason"])
    return "answered" if finished == list(range(body.get("n", 1))) else "unfinished"


async def metrics(http: httpx.AsyncClient) -> dict[str, list[float]]:
    """A value for each replica."""
    values = defaultdict(list)
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for sample in family.samples:
            values[sample.name.removeprefix("vllm:")].append(sample.value)
    return dict(values)


async def is_idle(http: httpx.AsyncClient) -> bool:
    for _ in range(300):  # The last hang-ups may still be on their way.
        now = await metrics(http)
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        if not any(sum(now[name]) for name in gauges):
            return True
        await asyncio.sleep(0.1)
    return False


def connect(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, verify=False)


class MemoryCap:
    """Kills the server, as a container would, once it and its workers hold more than the cap."""

    def __init__(self, processes: list[psutil.Process], mebibytes: int) -> None:
        self._processes, self._cap = processes, mebibytes
        self.now = self.peak = self.recent_peak = 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while self.peak <= self._cap:
                self.now = sum(process.memory_info().rss for process in self._processes) / 2**20
                self.peak, self.recent_peak = (
                    max(self.peak, self.now),
                    max(self.recent_peak, self.now),
                )
                time.sleep(0.02)
            for process in self._processes:
                process.kill()


async def mixed(url: str, cap: MemoryCap, arguments: argparse.Namespace) -> dict[str, bool]:
    clients, requests = arguments.clients, arguments.requests
    outcomes: Counter[str] = Counter()
    memory: list[float] = []
    probes: list[tuple[int, float]] = []
    numbers = iter(range(requests))

    async def client() -> None:
        async with connect(url) as http:
            for number in numbers:
                outcome = await ask(http, number)
                outcomes[outcome] += 1
                memory.append(cap.now)

    async with connect(url) as http:
        load = asyncio.gather(*(client() for _ in range(clients)))
        while not load.done():
            start = time.monotonic()
            probes.append(((await http.get("/health")).status_code, time.monotonic() - start))
            await asyncio.sleep(0.2)
        await load
        idle, end = await is_idle(http), await metrics(http)

    dropped = len(range(0, requests, DROPPED_SHARE))
    early, late = max(memory[: requests // 2]), max(memory[requests // 2 :])
    slowest, preemptions = max(seconds for _, seconds in probes), end["num_preemptions_total"]
    return {
        f"Every request that stayed was answered: {dict(outcomes)}": (
            outcomes == {"answered": requests - dropped, "dropped": dropped}
        ),
        f"Each replica's cache ran out: {list(map(int, preemptions))} preemptions": all(
            preemptions
        ),
        "No sequence is left, and all blocks are free": idle,
        f"Memory is flat: at most {early:.0f} MiB in the first half, {late:.0f} in the second": (
            late <= early * (1 + MAX_GROWTH)
        ),
        f"/health was 200 all {len(probes)} times, in {slowest:.2f} s at most": (
            all(status == 200 for status, _ in probes)
        ),
    }


async def heavy(url: str, cap: MemoryCap, arguments: argparse.Namespace) -> dict[str, bool]:
    wrong, lost, longest_gap = [], 0, 0.0
    print("| Beside the bystander | Seconds | Longest gap, s | Slowest /health, s | Peak MiB |")
    print("|---|---|---|---|---|")
    async with connect(url) as http, connect(url) as own:
        context = (await http.get("/v1/models")).json()["data"][0]["max_model_len"]
        for name, client in CLIENTS.items():
            bystander, start, cap.recent_peak = Bystander(own), time.monotonic(), 0
            watching = asyncio.create_task(bystander.run())
            try:
                right = await client(Heavy(http, context, arguments.long_prompt))
                seconds = time.monotonic() - start
                await asyncio.sleep(0.5)  # Hanging up has its own cost.
            finally:
                bystander.done = True
            await watching
            wrong += [] if right and await is_idle(http) else [name]
            lost, longest_gap = lost + bystander.lost, max(longest_gap, bystander.longest_gap)
            waits = f"{bystander.longest_gap:.2f} | {bystander.slowest_health:.2f}"
            print(f"| {name} | {seconds:.1f} | {waits} | {cap.recent_peak:.0f} |", flush=True)
    return {
        f"Each heavy client got its answer and left no block. Failed: {wrong}": not wrong,
        f"The bystander lost {lost} answers, and its longest gap was {longest_gap:.2f} s": not lost,
    }


Part = Callable[[str, MemoryCap, argparse.Namespace], Coroutine[Any, Any, dict[str, bool]]]
Workers = Callable[[psutil.Process], Iterable[psutil.Process]]


def children(server: psutil.Process) -> list[psutil.Process]:
    return server.children(recursive=True)


def run(
    part: Part, arguments: argparse.Namespace, flags: list[str], workers: Workers
) -> dict[str, bool]:
    command = [sys.executable, "-m", "engine", "serve", arguments.model, *flags]
    command += ["--platform", arguments.platform, "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        limited = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh", *command]
        server = subprocess.Popen(limited, stderr=file)
        try:
            deadline = time.monotonic() + arguments.timeout
            while not (found := re.search(r"Serving on (\S+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            process = psutil.Process(server.pid)
            cap = MemoryCap([process, *workers(process)], arguments.memory_cap)
            try:
                work = part(found[1], cap, arguments)
                checks = asyncio.run(asyncio.wait_for(work, arguments.timeout))
            except (httpx.TransportError, OSError) as error:
                checks = {f"The {part.__name__} part ran to its end: {error!r}": False}
        finally:
            server.terminate()
            status = server.wait()
        clean = status == 0 and "Traceback" not in log.read_text()
    within_cap = cap.peak <= arguments.memory_cap
    return {
        **checks,
        f"Memory peaked at {cap.peak:.0f} MiB, of a cap of {arguments.memory_cap}": within_cap,
        f"The {part.__name__} part's server logged no traceback, and exited 0": clean,
    }


def main(words: list[str] | None = None, workers: Workers = children) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--platform", default="cpu")
    add("--only", choices=("mixed", "heavy"), help="run one part")
    add("--memory-cap", type=int, default=4096, metavar="MIB", help="of server and workers")
    add("--timeout", type=float, default=3600, help="seconds for each part")
    add("--kv-cache-memory-bytes", default="64M", help="of the mixed part")
    add("--clients", type=int, default=64)
    add("--requests", type=int, default=2000)
    add("--heavy-kv-cache-memory-bytes", default="1G", help="must hold the model's whole context")
    add("--long-prompt", type=int, default=32768, help="tokens, as far as the context holds them")
    arguments, flags = parser.parse_known_args(words)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * SILENT_CONNECTIONS), hard))

    checks, cache = {}, "--kv-cache-memory-bytes"
    if arguments.only != "heavy":
        own = [cache, arguments.kv_cache_memory_bytes, "--max-model-len", str(CONTEXT)]
        checks |= run(mixed, arguments, [*flags, *own], workers)
    if arguments.only != "mixed":
        checks |= run(
            heavy, arguments, [*flags, cache, arguments.heavy_kv_cache_memory_bytes], workers
        )
    for text, holds in checks.items():
        print("ok    " if holds else "FAILED", text)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
