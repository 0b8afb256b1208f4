"""Many clients send mixed requests to a server with a small cache, and some hang up midway.

It starts the server itself, on loopback, and exits 1 unless every check holds. Flags that it does
not know go to `engine serve`. The cache must be small enough to force preemption.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

CONTEXT = 256
DROPPED_SHARE = 5  # One in this many.
MOST_GROWTH = 0.03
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


async def metrics(http: httpx.AsyncClient) -> dict[str, float]:
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {s.name.removeprefix("vllm:"): s.value for family in families for s in family.samples}


async def soak(url: str, server: psutil.Process, clients: int, requests: int) -> dict[str, bool]:
    outcomes: Counter[str] = Counter()
    memory: list[int] = []
    probes: list[tuple[int, float]] = []
    numbers = iter(range(requests))

    def connect() -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, verify=False)

    async def client() -> None:
        async with connect() as http:
            for number in numbers:
                outcome = await ask(http, number)
                outcomes[outcome] += 1
                memory.append(sum(p.memory_info().rss for p in (server, *workers)))

    workers = server.children(recursive=True)
    async with connect() as http:
        load = asyncio.gather(*(client() for _ in range(clients)))
        while not load.done():
            start = time.monotonic()
            probes.append(((await http.get("/health")).status_code, time.monotonic() - start))
            await asyncio.sleep(0.2)
        await load
        for _ in range(100):  # The last hang-ups may still be on their way.
            if not (end := await metrics(http))["kv_cache_usage_perc"]:
                break
            await asyncio.sleep(0.1)

    dropped = len(range(0, requests, DROPPED_SHARE))
    left = end["num_requests_running"] + end["num_requests_waiting"] + end["kv_cache_usage_perc"]
    early, late = max(memory[: requests // 2]) / 2**20, max(memory[requests // 2 :]) / 2**20
    slowest, preemptions = max(seconds for _, seconds in probes), end["num_preemptions_total"]
    return {
        f"Every request that stayed was answered: {dict(outcomes)}": (
            outcomes == {"answered": requests - dropped, "dropped": dropped}
        ),
        f"The cache ran out: {preemptions:.0f} preemptions": preemptions > 0,
        "No sequence is left, and all blocks are free": left == 0,
        f"Memory is flat: at most {early:.0f} MiB in the first half, {late:.0f} in the second": (
            late <= early * (1 + MOST_GROWTH)
        ),
        f"/health was 200 all {len(probes)} times, in {slowest:.2f} s at most": (
            all(status == 200 for status, _ in probes)
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-cache-memory-bytes", default="64M")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000)
    arguments, flags = parser.parse_known_args()
    flags += ["--kv-cache-memory-bytes", arguments.kv_cache_memory_bytes]
    flags += ["--max-model-len", str(CONTEXT), "--host", "127.0.0.1", "--port", "0"]

    with tempfile.NamedTemporaryFile() as file:
        log, command = Path(file.name), [sys.executable, "-m", "engine", "serve", arguments.model]
        server = subprocess.Popen([*command, *flags], stderr=file)
        try:
            while not (found := re.search(r"Serving on (\S+)\n", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            process = psutil.Process(server.pid)
            checks = asyncio.run(soak(found[1], process, arguments.clients, arguments.requests))
        finally:
            server.terminate()
            status = server.wait()
        clean = status == 0 and "Traceback" not in log.read_text()
    checks["The server logged no traceback, and exited 0"] = clean
    for text, holds in checks.items():
        print("ok    " if holds else "FAILED", text)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
