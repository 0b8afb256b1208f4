"""The product as a user installs it: outside the checkout, from wheels and from a git URL."""

import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.models import SMOL
from support.servers import running_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    venv.create(folder, with_pip=True)
    return folder


def pip(environment, *arguments):
    subprocess.run([environment / "bin" / "pip", *arguments], check=True, cwd=environment)


def from_wheels(folder):
    for project in (ROOT, ROOT / "plugins" / "engine-openvino"):
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project]
        subprocess.run(build, check=True)
    return ["--find-links", folder, "core", "engine-openvino"]


def from_git(_):
    url = f"git+{ROOT.as_uri()}"
    return [url, f"{url}#subdirectory=plugins/engine-openvino"]


@pytest.mark.parametrize("source", [from_wheels, from_git])
def test_openvino_streams_to_16_chats(environment, tmp_path, source):
    pip(environment, "uninstall", "--yes", "core", "engine-openvino")
    pip(environment, "install", "--constraint", ROOT / "requirements-dev.txt", *source(tmp_path))
    command = [environment / "bin" / "engine"]
    with running_server(SMOL, "--platform", "openvino", command=command) as server:
        client = server.client()

        def ask(number):
            messages = [{"role": "user", "content": f"What is the capital of France? ({number})"}]
            stream = client.chat.completions.create(
                model=SMOL, messages=messages, temperature=0, max_tokens=24, stream=True
            )
            return [chunk.choices[0].delta.content for chunk in stream]

        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(ask, range(16)))
    for pieces in answers:
        assert len(pieces) > 3 and "Paris" in "".join(pieces)
