"""Plugins as they were written for each release, against today's core."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine import LLM
from engine_conformance._check import check
from engine_conformance._report import as_text

from support.families import PROMPT, SCORED, check_family, save_family
from support.gguf_files import save_llama
from support.models import assert_matches
from support.plugins import install_frozen_numpy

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
@pytest.mark.parametrize("name", ["engine-frozen", "engine-frozen11", "engine-frozen11-numpy"])
def test_a_template_passes_its_own_tests_and_so_the_static_and_simulated_tiers(tmp_path, name):
    copy = shutil.copytree(FROZEN / name, tmp_path / "plugin")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy / "src")},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_the_first_template_runs_on_its_pretend_device(monkeypatch):
    monkeypatch.setenv("FROZEN_PRETEND", "1")
    report = check(str(PLUGIN), tiers=["device"])
    assert report.passed, as_text(report)
    passed = {each.id for each in report.tiers[0].checks if each.status == "passed"}
    assert {"device.generation.offline", "device.generation.http"} <= passed


@pytest.mark.slow
def test_one_with_its_own_worker_and_ops_passes_the_kit():
    report = check(str(FROZEN / "engine-frozen-numpy"), tiers=["static", "device"])
    assert [tier.status for tier in report.tiers] == ["passed"] * 2, as_text(report)


@pytest.mark.parametrize("family", ["granite", "smollm3", "glm4", "ministral", "olmo3"])
def test_it_runs_families_that_came_after_it(tmp_path, monkeypatch, family):
    install_frozen_numpy(tmp_path, monkeypatch)
    check_family(save_family(tmp_path / "model", family), "frozen-numpy")


def test_it_runs_a_checkpoint_that_is_stored_quantized(tmp_path, monkeypatch):
    install_frozen_numpy(tmp_path, monkeypatch)
    reference = save_llama(tmp_path / "model.gguf", ["Q4_K", "Q6_K", "Q8_0"])
    with LLM(tmp_path / "model.gguf", platform="frozen-numpy", max_model_len=64) as llm:
        assert_matches(reference, llm.generate(PROMPT, SCORED)[0])
