"""The plugin that `engine-conformance new` writes."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from engine_conformance._check import check
from engine_conformance._report import as_text
from engine_conformance._template import write_plugin

from support.families import check_family, save_family
from support.plugins import install_plugin


@pytest.mark.parametrize(
    ("name", "package", "tensors"),
    [
        ("acme", "engine_acme", "torch"),
        ("my-npu_2", "engine_my_npu_2", "torch"),
        ("my-npu_2", "engine_my_npu_2", "numpy"),
    ],
)
def test_the_files_are_well_formed_and_name_the_platform(tmp_path, name, package, tensors):
    write_plugin(name, tmp_path, tensors)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"engine.plugins.v1": {name: package}}
    assert (tmp_path / "src" / package / "__init__.py").is_file()
    sources = [path.read_text() for path in tmp_path.rglob("*.py")]
    assert any("import torch" in source for source in sources) == (tensors == "torch")
    assert any("torch" in each for each in project["dependencies"]) == (tensors == "torch")
    assert project["dependencies"][0] == "core>=1.1,<2"
    (guide,) = re.findall(r"docs/[\w-]+\.md", (tmp_path / "README.md").read_text())
    assert (Path(__file__).parents[2] / guide).is_file()
    job = yaml.safe_load((tmp_path / ".github/workflows/ci.yml").read_text())["jobs"]["test"]
    assert job["env"] == {"ENGINE_GIT_URL": "${{ vars.ENGINE_GIT_URL }}"}
    assert job["steps"][-1] == {"run": "pytest"}
    lint = [sys.executable, "-m", "ruff", "check", "--no-cache"]
    subprocess.run(lint, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "name", ["", "Acme", "3d", "a b", "a/b", "a--b", "é", "a\n", "a" * 21, "cpu", "conformance"]
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    with pytest.raises(ValueError, match="platform"):
        write_plugin(name, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_an_unknown_kind_of_tensors_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Choose torch or numpy"):
        write_plugin("acme", tmp_path, "jax")


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for folder in (tmp_path, tmp_path / "README.md"):
        with pytest.raises(FileExistsError, match="in use"):
            write_plugin("acme", folder)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_it_passes_its_own_tests_and_with_them_the_kit(tmp_path):
    write_plugin("acme", tmp_path)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "src")},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_the_one_over_numpy_passes_the_kit(tmp_path, monkeypatch):
    write_plugin("acme", tmp_path, "numpy")
    monkeypatch.setenv("ACME_PRETEND", "1")
    # Its simulation is the same code.
    report = check(str(tmp_path), tiers=["static", "device"])
    assert [tier.status for tier in report.tiers] == ["passed"] * 2, as_text(report)


@pytest.mark.parametrize("family", ["phi3", "gpt_oss", "deepseek_v3"])
def test_the_one_over_numpy_runs_the_families_that_its_features_bring(
    tmp_path, monkeypatch, family
):
    write_plugin("over-numpy", tmp_path / "plugin", "numpy")
    install_plugin(tmp_path, "over-numpy", "from engine_over_numpy import *", distribution="entry")
    for path in (tmp_path, tmp_path / "plugin/src"):
        monkeypatch.syspath_prepend(path)
    monkeypatch.setenv("OVER_NUMPY_PRETEND", "1")
    check_family(save_family(tmp_path / "model", family), "over-numpy")
