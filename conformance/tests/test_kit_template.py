"""The plugin that `engine-conformance new` writes."""

import os
import subprocess
import sys
import tomllib

import pytest
import yaml

from engine_conformance._template import write_plugin


@pytest.mark.parametrize(
    ("name", "package"), [("acme", "engine_acme"), ("my-npu_2", "engine_my_npu_2")]
)
def test_the_files_are_well_formed_and_name_the_platform(tmp_path, name, package):
    write_plugin(name, tmp_path)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"engine.plugins.v1": {name: package}}
    assert (tmp_path / "src" / package / "__init__.py").is_file()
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
