"""`engine serve` in a process of its own, on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path
    key: str = "none"

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def http(self):
        headers = {"Authorization": f"Bearer {self.key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120)

    def health(self):
        return httpx.get(f"{self.url}/health", timeout=60).status_code

    def metric(self, name):
        """The sum of `vllm:NAME` over its labels."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=60).text)
        values = [s.value for f in families for s in f.samples if s.name == f"vllm:{name}"]
        assert values, f"There is no metric {name}."
        return sum(values)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @contextmanager
    def frozen_worker(self):
        """Requests stay open for as long as a test needs, however fast the machine."""
        workers = self.children()
        for worker in workers:
            worker.suspend()
        try:
            yield
        finally:
            for worker in filter(psutil.Process.is_running, workers):
                worker.resume()


@contextmanager
def running_server(*arguments, command=(sys.executable, "-m", "engine"), key=None, warm=True):
    """With `warm=False` it is yielded as soon as it has its port."""
    environment = {**os.environ, "VLLM_API_KEY": key or ""}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with log.open("w") as out:
            process = subprocess.Popen(
                [*command, "serve", *arguments, "--port", "0"],
                stdout=out,
                stderr=out,
                cwd=folder,
                env=environment,
            )
        try:
            line = r"Serving on (\S+)\n" if warm else r"Listening on (\S+)\. "
            wait_until(lambda: process.poll() is not None or re.search(line, log.read_text()), 500)
            assert process.poll() is None, f"The server did not start:\n{log.read_text()}"
            yield Server(re.search(line, log.read_text())[1], process, log, key or "none")
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Still not so after {seconds} s."
        time.sleep(0.05)
