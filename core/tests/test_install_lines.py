"""Anyone could publish our names on an index, so no line that we give may let pip look for them."""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from engine.platforms.hardware import install_line

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT, ROOT / "conformance", *sorted(ROOT.glob("plugins/engine-*"))]
DECLARED = [tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in FOLDERS]
PROJECTS = {project["name"]: project for project in DECLARED}


def is_path_of(name, word):
    """As a folder of a clone, or as a wheel file."""
    inside = {"core": "", "engine-conformance": "/conformance"}.get(name, f"/plugins/{name}")
    folder, wheel = rf"(\.|/src|\$ENGINE){inside}", rf"dist/{name.replace('-', '_')}-\*\.whl"
    return re.fullmatch(rf"({folder}|{wheel})(\[.*\])?", word)


def lines_in(text):
    """What follows each `pip install`, up to a comment or the end of its quotation."""
    found = re.findall(r"pip install ((?:(?!pip install| # )[^`\n])*)", text.replace("\\\n", ""))
    return [line.strip() for line in found]


def left_to_an_index(line):
    """Our distributions that the line asks for, or that those need, without giving a path."""
    words = [word.strip("'\",") for word in line.split()]
    given = {name for name in PROJECTS for word in words if is_path_of(name, word)}
    needed = {Requirement(text).name for name in given for text in PROJECTS[name]["dependencies"]}
    by_name = {re.split(r"[\[=<>]", word)[0] for word in words}
    return ((needed - given) | by_name) & PROJECTS.keys()


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--find-links dist core engine-native", {"core", "engine-native"}),
        ("'./plugins/engine-neuron[xla]'", {"core"}),
        ("dist/core-*.whl dist/engine_rocm-*.whl", {"engine-triton"}),
        (". ./plugins/engine-triton './plugins/engine-rocm[simulate]' pytest", set()),
    ],
)
def test_what_a_line_leaves_to_an_index(line, names):
    assert left_to_an_index(line) == names


def test_every_line_in_the_manual_and_in_a_remedy_gives_ours_as_paths():
    patterns = ["*.md", "docs/*.md", "conformance/*.md", "plugins/*/*.md"]
    patterns += ["core/engine/**/*.py", "conformance/src/**/*.py", "plugins/*/src/**/*.py"]
    texts = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern)]
    texts += [install_line(name.removeprefix("engine-")) or "" for name in PROJECTS]
    lines = [line for text in texts for line in lines_in(text)]
    assert len(lines) > 40
    assert [line for line in lines if left_to_an_index(line)] == []


def write_decoy(folder, name):
    stem = f"{name.replace('-', '_')}-1.99.0"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.99.0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{stem}.dist-info/{file}", text)


@pytest.mark.slow
def test_pip_takes_ours_though_higher_versions_are_on_offer(tmp_path):
    (decoys := tmp_path / "decoys").mkdir()
    for name in PROJECTS:
        write_decoy(decoys, name)
    for folder in (ROOT, ROOT / "plugins/engine-triton", ROOT / "plugins/engine-rocm"):
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
        subprocess.run(build, cwd=folder, check=True)

    def taken(line, cwd):
        """The folder stands in for an index. Only an upgrade looks past what is installed here."""
        flags = f"--no-index --find-links {decoys} --upgrade --upgrade-strategy eager --quiet"
        flags += " --dry-run --no-build-isolation --report -"
        command = f"{sys.executable} -m pip --isolated install {flags} {line}"
        report = json.loads(subprocess.check_output(command, shell=True, cwd=cwd))
        return {item["metadata"]["name"]: item["metadata"]["version"] for item in report["install"]}

    ours = {name: PROJECTS[name]["version"] for name in ("core", "engine-triton", "engine-rocm")}
    in_a_clone, from_wheels = lines_in(install_line("rocm").replace("(in a clone), or:", ""))
    assert taken(in_a_clone, ROOT) == taken(from_wheels, tmp_path) == ours
    assert taken("--find-links dist core", tmp_path) == {"core": "1.99.0"}
