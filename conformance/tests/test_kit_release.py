"""What ties the kit to its core and to its manual."""

import json
import re
import tomllib
from pathlib import Path

from engine_conformance._running import CHECKS as RUNNING_CHECKS
from engine_conformance._static._core_floor import NAMES_OF_1_0
from engine_conformance._static._tier import CHECKS as STATIC_CHECKS

KIT = Path(__file__).parents[1]


def test_the_kit_has_cores_version_and_pins_it():
    kit, core = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (KIT, KIT.parent)
    )
    assert kit["version"] == core["version"]
    assert f"core=={core['version']}" in kit["dependencies"]


def test_only_two_modules_import_cores_private_code():
    private = re.compile(r"^\s*(from|import) engine\.(?!(contract|sdk)\s)", re.MULTILINE)
    users = [file.name for file in KIT.glob("src/**/*.py") if private.search(file.read_text())]
    assert sorted(users) == ["_core.py", "_core_models.py"]


def test_the_kit_knows_the_names_of_release_1_0():
    snapshot = json.loads((KIT / "frozen/snapshot-1.0.json").read_text())
    assert (
        set(filter(re.compile(r"engine\.(contract|sdk)\.\w+").fullmatch, snapshot)) == NAMES_OF_1_0
    )


def test_the_manual_lists_every_check():
    manual = (KIT.parent / "docs/conformance-checks.md").read_text()
    listed = set(re.findall(r"^\| `([a-z]+\.[\w-]+)` \|", manual, re.MULTILINE))
    assert listed == {*STATIC_CHECKS, "static.build", "static.resolve", *RUNNING_CHECKS}
