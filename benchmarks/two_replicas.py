"""Two replicas behind one port: chats go where their prefix is, and one survives the other.

With --soak they serve soak.py instead, which gets the flags that this does not know. With --ray
each is on a Ray node in a network namespace, as in two_hosts.py, which needs root and `ip`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import soak
from prometheus_client.parser import text_string_to_metric_families
from two_hosts import ADDRESSES, PATIENCE, inside, ip, start_ray, two_hosts

# The replica of each chat's first turn. Neither taking turns nor staying put gives this order.
HOMES = 1, 1, 0, 1, 0, 0
ANSWER_TOKENS = 24


def require(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def wait_until(condition, problem):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        require(time.monotonic() < deadline, problem)
        time.sleep(0.1)
    return found


def metric(http, name):
    """Its value for each replica."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"vllm:{name}"]
    return [sum(s.value for s in samples if s.labels["engine"] == engine) for engine in "01"]


def chat(http, messages, replica=None):
    body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "temperature": 0}
    headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
    return http.post("/v1/chat/completions", json=body, headers=headers)


def is_whole(answer):
    return answer.is_success and answer.json()["usage"]["completion_tokens"] == ANSWER_TOKENS


def user(text):
    return {"role": "user", "content": text}


def second_turns(http):
    chats = [[user(f"{number} is a number. " * 6)] for number in range(len(HOMES))]
    lengths = []
    for messages, home in zip(chats, HOMES, strict=True):
        first = chat(http, messages, home).raise_for_status().json()
        answer = {"role": "assistant", "content": first["choices"][0]["message"]["content"]}
        messages += [answer, user("Go on.")]
        lengths.append(first["usage"]["prompt_tokens"])
    for messages, home, length in zip(chats, HOMES, lengths, strict=True):
        before = metric(http, "prefix_cache_hits_total")[home]
        chat(http, messages).raise_for_status()
        hits = metric(http, "prefix_cache_hits_total")[home] - before
        require(hits > length / 2, f"a second turn found {hits:.0f} tokens on replica {home}")
    print(f"Each of {len(HOMES)} second turns reached the replica that has its prefix.")


def one_dies(http, server, workers):
    victim, survivor = workers
    homes = [0, 1] * 4
    with ThreadPoolExecutor(len(homes)) as pool:
        try:
            for worker in workers:  # So that requests are open on both, however fast they are.
                worker.suspend()
            asked = [pool.submit(chat, http, [user("Hello.")], home) for home in homes]
            wait_until(lambda: all(metric(http, "num_requests_running")), "a replica stayed idle")
            victim.kill()
            wait_until(lambda: not all(metric(http, "engine_up")), "the death went unnoticed")
        finally:
            survivor.resume()
        dead = metric(http, "engine_up").index(0)
        for home, answer in zip(homes, (future.result() for future in asked), strict=True):
            is_right = answer.status_code == 503 if home == dead else is_whole(answer)
            require(is_right, f"replica {dead} died, and a request on {home} got {answer.text}")
        later = pool.map(lambda number: chat(http, [user(f"{number}?")]), range(len(homes)))
        require(all(map(is_whole, later)), "a request after the death was lost")
    require(http.get("/health").is_success, "/health failed with a replica left")
    print(f"Replica {dead} was killed: its requests got 503, and no other was lost.")
    survivor.kill()
    require(server.wait(PATIENCE) > 0, f"the server ended with status {server.returncode}")
    print(f"With none left, the server exited with status {server.returncode}.")


@contextmanager
def serving(model, flags):
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        command = [sys.executable, "-m", "engine", "serve", model, *flags, "--port", "0"]
        server = subprocess.Popen([*command, "--max-model-len", "512"], stderr=file)

        def url():
            require(server.poll() is None, "the server did not start")
            return re.search(r"Serving on (\S+)\n", log.read_text())

        try:
            address = wait_until(url, "the server did not start in time")[1]
            with httpx.Client(base_url=address, timeout=PATIENCE, trust_env=False) as http:
                yield server, http
        except BaseException:
            print(f"The server's log:\n{log.read_text()}", file=sys.stderr)
            raise
        finally:
            server.terminate()
            server.wait()


def actors(hosts):
    """The one on each host."""
    found = []
    for host in hosts:
        own = []
        for pid in ip("netns", "pids", host).split():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                own += [process] if "".join(process.cmdline()).startswith("ray::RankActor") else []
        require(len(own) == 1, f"{host} has {len(own)} replicas")
        found += own
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="a folder (default: SmolLM2-135M-Instruct)")
    parser.add_argument("--platform", default="native")
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--soak", action="store_true")
    parser.add_argument("--hosts", nargs=2, help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    from huggingface_hub import snapshot_download

    model = arguments.model or snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    if arguments.ray and not arguments.hosts:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, two_hosts() as hosts:
            for host, address in zip(hosts, ADDRESSES, strict=True):
                start_ray(host, address, 1, folder)
            again = [sys.executable, *sys.argv, "--model", model, "--hosts", *hosts]
            return subprocess.call(**inside(hosts[0], *again))

    def workers(server):
        return actors(arguments.hosts) if arguments.ray else server.children()

    flags += ["--platform", arguments.platform, "--data-parallel-size", "2"]
    flags += ["--distributed-executor-backend", "ray"] if arguments.ray else []
    if arguments.soak:
        return soak.main(["--model", model, *flags], workers)
    with serving(model, flags) as (server, http):
        second_turns(http)
        one_dies(http, server, workers(psutil.Process(server.pid)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
