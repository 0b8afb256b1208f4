"""The product as a user installs it: outside the checkout, from wheels and from a git URL."""

import json
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.requirements import Requirement

from support.models import SMOL
from support.plugins import HAS_NATIVE, NATIVE
from support.servers import running_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
ROOT = Path(__file__).parents[2]
PLUGINS = {path.parent.name: path.parent for path in sorted(ROOT.glob("plugins/*/pyproject.toml"))}
if not HAS_NATIVE:
    del PLUGINS["engine-native"]
PROJECTS = {"core": ROOT, "engine-conformance": ROOT / "conformance", **PLUGINS}


def declared(name):
    return tomllib.loads((PROJECTS[name] / "pyproject.toml").read_text())


def platforms_of(*names):
    groups = [declared(name)["project"].get("entry-points", {}) for name in names]
    return {platform for group in groups for platform in group.get("engine.plugins.v1", ())}


def wheels(dist, *names):
    """Their files, and those of ours that they need. pip would ask an index for any left out."""
    needed = [
        Requirement(text).name for n in names for text in declared(n)["project"]["dependencies"]
    ]
    ours = sorted({*names, *needed} & PROJECTS.keys())
    return [next(dist.glob(f"{name.replace('-', '_')}-*.whl")) for name in ours]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """With neither --sdist nor --wheel, `build` makes the wheel from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    for project in PROJECTS.values():
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project]
        subprocess.run(build, check=True)
    return folder


@pytest.fixture(scope="module")
def _shared_environment(tmp_path_factory, dist):
    folder = tmp_path_factory.mktemp("user")
    venv.create(folder, with_pip=True)
    install(folder, *wheels(dist, "core"))
    return folder, installed(folder)


@pytest.fixture
def environment(_shared_environment):
    """What core requires, which is installed once because it is large, and nothing else."""
    folder, with_core = _shared_environment
    run(folder, "pip", "uninstall", "--yes", "core", *(installed(folder) - with_core))
    return folder


def run(environment, program, *arguments):
    command = [environment / "bin" / program, *arguments]
    return subprocess.check_output(command, cwd=environment, text=True)


def install(environment, *arguments):
    pins = ROOT / "requirements-dev.txt"
    run(environment, "pip", "install", "--no-compile", "--constraint", pins, *arguments)


def installed(environment):
    rows = json.loads(run(environment, "pip", "list", "--format=json"))
    return {row["name"].replace("_", "-") for row in rows}


def assert_doctor_shows(environment, platforms):
    rows = json.loads(run(environment, "engine", "doctor", "--json"))["platforms"]
    assert {row["name"] for row in rows if row["status"] != "not-installed"} == platforms
    assert not [row for row in rows if row["status"] == "broken"]


@pytest.mark.parametrize("name", PROJECTS)
def test_a_distribution_is_complete(dist, name):
    stem = f"{name.replace('-', '_')}-{declared(name)['project']['version']}"
    package = "engine" if name == "core" else name.replace("-", "_")
    licence = (ROOT / "LICENSE").read_bytes()
    (wheel_file,) = dist.glob(f"{stem}-*.whl")
    assert wheel_file.name.endswith("-py3-none-any.whl") == (name != "engine-native")
    with tarfile.open(dist / f"{stem}.tar.gz") as sdist:
        assert sdist.extractfile(f"{stem}/LICENSE").read() == licence
    with zipfile.ZipFile(wheel_file) as wheel:
        assert {file.split("/")[0] for file in wheel.namelist()} == {package, f"{stem}.dist-info"}
        assert f"{package}/py.typed" in wheel.namelist()
        assert wheel.read(f"{stem}.dist-info/licenses/LICENSE") == licence
        metadata = Metadata.from_email(wheel.read(f"{stem}.dist-info/METADATA"), validate=True)
    assert metadata.summary and metadata.description
    assert metadata.description_content_type == "text/markdown"
    assert metadata.license_expression == "MIT"
    assert metadata.requires_python == ">=3.11"
    assert not [requirement for requirement in metadata.requires_dist if requirement.url]
    assert set(metadata.classifiers or ()) >= {
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.13",
        "Typing :: Typed",
    }


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_installs_beside_core_alone(environment, dist, name):
    install(environment, *wheels(dist, name))
    assert_doctor_shows(environment, platforms_of("core", name))


def git_urls(_, *names):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("it needs git and a clone")
    url = f"git+{ROOT.as_uri()}"
    folders = [PROJECTS[name].relative_to(ROOT) for name in names]
    return [f"{url}#subdirectory={folder}" if folder.name else url for folder in folders]


@pytest.mark.parametrize("source", [wheels, git_urls])
def test_all_install_together_and_do_their_jobs(environment, dist, tiny_model, source):
    """Each platform generates, an accelerator's in simulation, and the kit checks a plugin."""
    install(environment, *source(dist, *PROJECTS), "triton")
    run(environment, "pip", "check")
    assert_doctor_shows(environment, platforms_of(*PROJECTS))

    def generate(platform):
        flags = ["--platform", platform, "--dtype=float32", "--max-model-len=128"]
        flags += ["--max-num-seqs=1", "--temperature=0", "--max-tokens=4", "--prompt=Hello"]
        flags += ["--simulate"] * (platform not in ("cpu", "native", "openvino"))
        return run(environment, "engine", "generate", tiny_model, *flags)

    texts = {platform: generate(platform) for platform in platforms_of(*PROJECTS)}
    assert texts["cpu"].strip() and texts == dict.fromkeys(texts, texts["cpu"])
    report = run(environment, "engine-conformance", "check", "openvino", "--tier=static", "--json")
    assert [tier["status"] for tier in json.loads(report)["tiers"]] == ["passed"]


@pytest.mark.parametrize("platform", [NATIVE, "openvino"])
def test_a_platform_streams_to_16_chats(environment, dist, platform):
    install(environment, *wheels(dist, f"engine-{platform}"))
    flags = ["--quantization=int8"] * (platform == "native")
    command = [environment / "bin" / "engine"]
    with running_server(SMOL, "--platform", platform, *flags, command=command) as server:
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
