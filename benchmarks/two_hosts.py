"""Serve one model across two Ray nodes, then cut one of them off.

Each node is a network namespace with no route out, since Ray reports its use even when told not
to. It needs root, `ip` (iproute2) and Ray:

    python benchmarks/two_hosts.py [FOLDER]
"""

import argparse
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

ADDRESSES = "10.77.0.1", "10.77.0.2"
HEAD = f"{ADDRESSES[0]}:6379"
PROMPT = "The capital of France is"
PATIENCE = 400
TOKEN = secrets.token_hex(32)


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def inside(host, *command):
    """Keywords of `subprocess.run` for a command on that host."""
    cluster = {"RAY_ADDRESS": HEAD, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
    return {"args": ["ip", "netns", "exec", host, *command], "env": os.environ | cluster}


@contextmanager
def two_hosts():
    """Two namespaces that reach each other and nothing else. All that runs in them ends here."""
    hosts = [f"engine-{os.getpid()}-{number}" for number in (0, 1)]
    with ExitStack() as cleanup:
        for host in hosts:
            ip("netns", "add", host)
            cleanup.callback(ip, "netns", "delete", host)
            cleanup.callback(_end_processes, host)
        ip("-n", hosts[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/30", "dev", "wire")
            ip("-n", host, "link", "set", "wire", "up")
            ip("-n", host, "link", "set", "lo", "up")
        yield hosts


def _end_processes(host):
    for pid in ip("netns", "pids", host).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def start_ray(host, address, cpus, folder, *flags):
    head = ["--head", "--no-monitor", "--include-dashboard=false", f"--temp-dir={folder}"]
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"),
        *(head if address == ADDRESSES[0] else [f"--address={HEAD}"]),
        "--include-log-monitor=false",
        *(f"--node-ip-address={address}", f"--num-cpus={cpus}", "--object-store-memory=80000000"),
        *flags,
    ]
    log = Path(folder) / f"{host}.log"
    # On a busy machine Ray gives up on its own processes, after a time that cannot be set.
    for _ in range(3):
        with log.open("w") as out:
            options = {"stdout": out, "stderr": out, "start_new_session": True, "timeout": PATIENCE}
            if subprocess.call(**inside(host, *command), **options) == 0:
                return
        _end_processes(host)
    sys.exit(f"Ray did not start:\n{log.read_text()}")


def serve_and_cut(model, other_host, folder):
    """Runs on the first host."""
    from engine import LLM, SamplingParams

    log = Path(folder) / "server.log"
    flags = "--platform cpu --tensor-parallel-size 2 --distributed-executor-backend ray"
    with log.open("w") as out:
        command = [sys.executable, "-m", "engine", "serve", model, *flags.split()]
        server = subprocess.Popen([*command, "--max-model-len", "256"], stdout=out, stderr=out)

    def require(condition, problem):
        if not condition:
            sys.exit(f"FAILED: {problem}. The server's log:\n{log.read_text()}")

    with LLM(model, platform="cpu", max_model_len=256) as llm:
        greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=0)
        alone = llm.generate(PROMPT, greedy, use_tqdm=False)[0].outputs[0]

    client = httpx.Client(base_url="http://127.0.0.1:8000", timeout=PATIENCE, trust_env=False)
    deadline = time.monotonic() + PATIENCE
    while True:
        require(server.poll() is None and time.monotonic() < deadline, "the server did not start")
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                break
        time.sleep(0.5)
    placement = next(line for line in log.read_text().splitlines() if "Ranks on Ray" in line)
    require(all(address in placement for address in ADDRESSES), "the ranks share a host")

    body = {"model": model, "prompt": PROMPT, "temperature": 0, "max_tokens": 12, "logprobs": 0}
    (choice,) = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    rows = zip(alone.token_ids, alone.logprobs, choice["logprobs"]["token_logprobs"], strict=True)
    gap = max(abs(entry[token].logprob - found) for token, entry, found in rows)
    require(choice["text"] == alone.text and gap < 1e-3, "two hosts and one rank differ")
    print(f"Two hosts give one rank's text, {choice['text']!r}, and its logprobs within {gap:.0e}.")

    ip("-n", other_host, "link", "set", "wire", "down")
    cut = time.monotonic()
    answer = client.post("/v1/completions", json=body)
    require(answer.is_server_error, f"the answer after the cut was {answer.status_code}")
    message = answer.json()["error"]["message"]
    print(f"{time.monotonic() - cut:.0f} s after the cut: {answer.status_code}, {message}")
    require(ADDRESSES[1] in message, "the error does not name the host")
    require(server.wait(PATIENCE) > 0, f"the server ended with status {server.returncode}")
    print(f"{time.monotonic() - cut:.0f} s after the cut: exit status {server.returncode}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="a model (default: SmolLM2-135M-Instruct)")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return serve_and_cut(arguments.folder, *arguments.inside)
    from huggingface_hub import snapshot_download

    model = arguments.folder or snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, two_hosts() as hosts:
        for host, address in zip(hosts, ADDRESSES, strict=True):
            start_ray(host, address, 1, folder)
        again = [sys.executable, __file__, model, "--inside", hosts[1], folder]
        return subprocess.call(**inside(hosts[0], *again))


if __name__ == "__main__":
    sys.exit(main())
