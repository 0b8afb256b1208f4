"""The "batch" workload as 16 streams over HTTP, beside the same offline, in alternating turns."""

import argparse
import json
import socket
import subprocess
import sys
import time
from contextlib import closing
from statistics import median, quantiles

import psutil
from engines import EngineProcess
from transformers import AutoTokenizer
from workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = [sys.executable, "-m", "engine"]
WORKLOAD = WORKLOADS["batch"]
# The faster the model, the more HTTP shows.
BITS = 8


def streamed(url: str) -> float:
    sizes = [f"--num-prompts={WORKLOAD.requests}", f"--input-len={WORKLOAD.own_tokens}"]
    sizes.append(f"--output-len={WORKLOAD.output_tokens}")
    report = subprocess.check_output([*ENGINE, "bench", "--base-url", url, *sizes, "--json"])
    return json.loads(report)["output_tokens_per_second"]


def offline(engine: EngineProcess, prompts: list[list[int]]) -> float:
    return WORKLOAD.counted_tokens / engine.generate(prompts, WORKLOAD.output_tokens)[0]


def wait_until_ready(server: subprocess.Popen, url: str) -> None:
    ask = [*ENGINE, "bench", "--base-url", url, "--num-prompts=1", "--output-len=1"]
    while subprocess.run(ask, capture_output=True).returncode:
        if server.poll() is not None:
            sys.exit("The server has stopped.")
        time.sleep(1)


def cpu_seconds(server: subprocess.Popen) -> float:
    """Of HTTP and the step loop. The worker has a process of its own, which is not counted."""
    times = psutil.Process(server.pid).cpu_times()
    return times.user + times.system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # The gap is a few percent, and a single round varies by twenty.
    parser.add_argument("--rounds", type=int, default=40)
    count = parser.parse_args().rounds
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    turns = [WORKLOAD.prompts(seed, tokenizer) for seed in range(count)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    flags = [
        "--platform=native",
        f"--quantization=int{BITS}",
        "--kv-cache-memory-bytes=1G",
        f"--port={port}",
    ]
    with subprocess.Popen([*ENGINE, "serve", MODEL, *flags], stdout=sys.stderr) as server:
        try:
            with closing(EngineProcess("native", MODEL, BITS, lookup=False)) as engine:
                wait_until_ready(server, url)
                before = cpu_seconds(server)
                rounds = [(streamed(url), offline(engine, prompts)) for prompts in turns]
                spent = (cpu_seconds(server) - before) / count
        finally:
            server.terminate()
    over_http, alone = map(median, zip(*rounds, strict=True))
    low, middle, high = quantiles(first / second for first, second in rounds)
    print(f"Output tokens a second: {over_http:.1f} over HTTP, {alone:.1f} offline")
    print(f"Ratio: {middle:.2f} (the middle half of the rounds: {low:.2f} to {high:.2f})")
    print(f"CPU seconds a turn in the server, outside its worker: {spent:.2f}")


if __name__ == "__main__":
    main()
