"""A plugin as it was written for contract 1.0, against today's core."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine_conformance._check import check
from engine_conformance._report import as_text

FROZEN = Path(__file__).parents[1] / "frozen"
PLUGIN = FROZEN / "engine-frozen"


def test_nothing_frozen_is_edited():
    recorded = dict(line.split()[::-1] for line in (FROZEN / "SHA256SUMS").read_text().splitlines())
    found = {
        file.relative_to(FROZEN).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in [*FROZEN.glob("engine-*/**/*"), *FROZEN.glob("snapshot-*")]
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert found == recorded, "Undo the edit. If one of these fails, core has broken it: fix core."


@pytest.mark.slow
def test_its_own_tests_pass_and_with_them_the_static_and_simulated_tiers(tmp_path):
    copy = shutil.copytree(PLUGIN, tmp_path / "plugin")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy / "src")},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_it_runs_on_its_pretend_device(monkeypatch):
    monkeypatch.setenv("FROZEN_PRETEND", "1")
    report = check(str(PLUGIN), tiers=["device"])
    assert report.passed, as_text(report)
    passed = {each.id for each in report.tiers[0].checks if each.status == "passed"}
    assert {"device.generation.offline", "device.generation.http"} <= passed
