"""`engine serve` in a process of its own, on loopback."""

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


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)


@contextmanager
def running_server(*arguments, command=(sys.executable, "-m", "engine")):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with log.open("w") as out:
            process = subprocess.Popen(
                [*command, "serve", *arguments, "--port", "0"], stdout=out, stderr=out, cwd=folder
            )
        try:
            yield Server(_wait_until_healthy(process, log), process, log)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def _wait_until_healthy(process, log):
    deadline = time.monotonic() + 500
    while process.poll() is None and time.monotonic() < deadline:
        found = re.search(r"Serving on (http://\S+)\n", log.read_text())
        if found and httpx.get(f"{found[1]}/health", timeout=60).status_code == 200:
            return found[1]
        time.sleep(0.1)
    raise AssertionError(f"The server did not start:\n{log.read_text()}")
