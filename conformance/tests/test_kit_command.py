"""The command as an author meets it: targets, reports, exit codes and waivers."""

import json
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree

import pytest

from engine_conformance import conformance_test
from engine_conformance._cli import main
from engine_conformance._environment import requirements
from engine_conformance._results import Finding, Outcome, TierUnavailable
from engine_conformance._running import CHECKS as RUNNING
from engine_conformance._selection import select_checks
from engine_conformance._static._tier import CHECKS
from engine_conformance._targets import open_target

HATCH = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[tool.hatch.build.targets.wheel]
packages = ["src/acme"]
"""
BANNER = "__init__.py", "# top", "print('Acme')"
WAIVER = "conformance.toml", None, "[[waiver]]\nid = 'static.side-effect'\nreason = 'A licence.'"


@pytest.fixture
def run(capsys):
    def call(*args):
        status = main(list(map(str, args)))
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return call


@pytest.fixture
def no_device(monkeypatch):
    def refuse(installed, tier, options, **choices):
        raise TierUnavailable("no /dev/acme0")

    monkeypatch.setattr("engine_conformance._running.run_tier", refuse)


def test_a_tier_that_cannot_run_fails_only_if_it_was_asked_for(run, acme_wheel, no_device):
    status, text = run("check", acme_wheel())
    assert status == 0
    assert "device: not run (no /dev/acme0)\nengine-acme 1.0: PASSED (static)" in text
    assert run("check", acme_wheel(), "--tier", "device")[0] == 1


def test_json_and_junit_carry_the_finding(run, acme_wheel, tmp_path):
    wheel = acme_wheel(("rare.py", None, r"raise ValueError('<\x1b[2J>')"))
    status, text = run("check", wheel, "--tier=static", "--json", "--junit", tmp_path / "a/r.xml")
    report = json.loads(text)
    (failed,) = [each for each in report["tiers"][0]["checks"] if each["status"] != "passed"]
    assert (status, report["passed"], failed["id"]) == (1, False, "static.import")
    (finding,) = failed["findings"]
    assert (finding["file"], finding["line"]) == ("acme/rare.py", 1)
    suite = ElementTree.parse(tmp_path / "a/r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == (str(len(CHECKS)), "1")
    assert r"ValueError: <\x1b[2J>" in suite.find("*[@name='static.import']/failure").text


def test_a_waiver_shows_and_fails_once_it_is_not_needed(run, acme_wheel):
    as_windows_saves = "conformance.toml", "system", "\ufeff\r\nsystem"
    status, text = run("check", acme_wheel(BANNER, WAIVER, as_windows_saves), "--tier=static")
    assert status == 0
    assert "WAIVED static.side-effect" in text and "A licence." in text
    status, text = run("check", acme_wheel(WAIVER), "--tier=static")
    assert status == 1
    assert "FAILED static.waiver acme/conformance.toml:3" in text


def test_usage_errors_exit_with_2(run, acme_wheel, tmp_path):
    (tmp_path / "cut.whl").write_bytes(b"PK")
    for args, text in [
        (["check", "no-such"], "Those installed are:"),
        (["check", tmp_path], "pyproject.toml"),
        (["wheel", tmp_path / "cut.whl"], "cannot be read as a wheel"),
        (["wheel", tmp_path / "gone.whl"], "does not exist"),
        (["check", acme_wheel(), "--junit", tmp_path], "--junit cannot be written"),
        (["check", acme_wheel(), "--tier=device", "--isolated"], "--tier static"),
        (["check", acme_wheel(), "--tier=static", "--platform-option=mode=x"], "mode=fast|exact"),
    ]:
        status, output = run(*args)
        assert status == 2 and text in output


def test_wheel_runs_nothing_and_needs_no_contract(run, acme_wheel, tmp_path):
    mark = "__init__.py", "# top", f"open({str(tmp_path / 'ran')!r}, 'w')"
    library = "entry_points.txt", "engine.plugins.v1", "other"
    assert run("wheel", acme_wheel(mark, library))[0] == 0
    status, text = run("wheel", acme_wheel(mark, ("compilation/", None, None)))
    assert status == 1 and "the wheel has no acme.compilation" in text
    assert not (tmp_path / "ran").exists()


def test_the_pytest_line_fails_with_the_report_and_skips_what_cannot_run(acme_wheel, no_device):
    wheel = acme_wheel(BANNER)
    test = conformance_test(Path(wheel))
    assert test.pytestmark[0].args == ("tier", ["static", "simulated", "device"])
    with pytest.raises(pytest.fail.Exception, match=r"static\.side-effect"):
        test("static")
    with pytest.raises(pytest.skip.Exception, match="no /dev/acme0"):
        test("device")
    with pytest.raises(pytest.fail.Exception, match="no /dev/acme0"):
        conformance_test(wheel, tiers=["device"])("device")


def test_a_folder_that_does_not_build_is_a_finding(run, acme_folder):
    status, text = run("check", acme_folder("[build-system"))
    assert status == 1 and "FAILED static.build" in text


@pytest.mark.slow
def test_data_that_git_ignores_is_missed(run, acme_folder):
    folder = acme_folder(HATCH, ("tables/mi300.csv", None, "1"))
    Path(folder, ".gitignore").write_text("*.csv\n")
    status, text = run("wheel", folder)
    assert status == 1 and "acme/tables/mi300.csv is in the sources and not in the wheel" in text


def test_an_installed_plugin_is_checked_by_name(run, acme_wheel, tmp_path, monkeypatch):
    site = tmp_path / "site"
    with zipfile.ZipFile(acme_wheel()) as archive:
        archive.extractall(site)
        (site / "engine_acme-1.0.dist-info/RECORD").write_text(",,\n".join(archive.namelist()))
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert run("check", "acme", "--tier=static")[0] == 0

    (site / "engine_acme-0.9.egg-info").mkdir()
    (site / "engine_acme-0.9.egg-info/PKG-INFO").write_text(
        "Metadata-Version: 2.1\nName: engine-acme\nVersion: 0.9\n"
    )
    status, text = run("check", "acme", "--tier=static")
    assert status != 0 and "stale" in text


@pytest.mark.slow
def test_the_sources_of_an_editable_install_are_out_of_sight():
    with open_target("cpu") as target:
        child = target.installed("cpu")
        code = (
            "import sys; print([p for p in sys.path if __import__('os').path.isdir(p + '/engine')])"
        )
        seen = subprocess.check_output([sys.executable, "-c", code], env=child.env, cwd=child.cwd)
        assert seen.decode().strip() == str([str(child.site)])


@pytest.mark.slow
def test_isolated_finds_a_conflict_behind_a_requirement(run, acme_wheel, tmp_path, monkeypatch):
    index = tmp_path / "index"
    index.mkdir()

    def publish(name, version, needs=""):
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(index / f"{stem}-py3-none-any.whl", "w") as archive:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
            archive.writestr(f"{stem}.dist-info/METADATA", metadata)
            archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")

    for needed in requirements(distribution("core")):
        publish(needed.name, distribution(needed.name).version)
    publish("acme-sdk", "1", "Requires-Dist: torch==2.5.1")
    publish("acme-sdk", "2", "Requires-Dist: torch>=2.9")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))

    def check(sdk):
        wheel = acme_wheel(("METADATA", None, f"Requires-Dist: acme-sdk=={sdk}"))
        return run("check", wheel, "--tier=static", "--isolated")

    assert check(2)[0] == 0
    status, text = check(1)
    assert status == 1 and "FAILED static.resolve" in text and "torch==2.5.1" in text


def test_the_module_runs_as_the_command_and_loads_no_torch():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "engine_conformance", "check"],
        capture_output=True,
        text=True,
    )
    assert output.returncode == 2
    assert "required: target" in output.stderr and "torch" not in output.stderr


@pytest.mark.slow
def test_no_waiver_excuses_a_finding_that_keeps_other_checks_from_running(run, acme_wheel):
    for id, edit in [
        ("static.entry-point", ("__init__.py", "# top", "1 / 0")),
        ("static.version-skew", ("METADATA", "core>=1.0,<2", "core>=0.3,<0.4")),
        ("device.platform.capabilities", ("__init__.py", "# top", "1 / 0")),
    ]:
        waiver = "conformance.toml", None, f"[[waiver]]\nid = '{id}'\nreason = 'Later.'"
        status, text = run("check", acme_wheel(edit, waiver), "--tier", id.partition(".")[0])
        assert status == 1 and f"FAILED {id}" in text and "no waiver excuses" in text


def test_what_did_not_run_after_a_refusal_has_not_passed(run, acme_wheel):
    wheel = acme_wheel(("METADATA", None, "Requires-Python: three"))
    report = json.loads(run("check", wheel, "--tier=static", "--isolated", "--json")[1])
    statuses = {each["id"]: each["status"] for each in report["tiers"][0]["checks"]}
    assert statuses["static.version-skew"] == "failed"
    assert {statuses[f"static.{id}"] for id in ("resolve", "import", "dependency")} == {"skipped"}


def test_a_platform_that_cannot_run_hides_no_finding_of_another(run, acme_wheel, monkeypatch):
    def run_tier(installed, tier, options, **choices):
        if installed.platform == "other":
            raise TierUnavailable("no /dev/other0")
        finding = Finding(check="device.ops.rope", expected="1", found="2", fix="Fix it.")
        return [Outcome(check=finding.check, findings=(finding,))]

    monkeypatch.setattr("engine_conformance._running.run_tier", run_tier)
    _, text = run("check", acme_wheel(("entry_points.txt", None, "other = acme")), "--tier=device")
    assert "FAILED device.ops.rope" in text and "no /dev/other0" in text


@pytest.mark.parametrize(
    "edit", [("METADATA", "Name: engine-acme\n", ""), ("entry_points.txt", "acme =", "acme")]
)
def test_a_wheel_with_broken_metadata_is_a_usage_error(run, acme_wheel, edit):
    status, text = run("wheel", acme_wheel(edit))
    assert status == 2 and "metadata" in text.lower()


def test_a_kit_for_another_core_blames_no_plugin(run, acme_wheel, monkeypatch):
    versions = {"core": "1.0.1", "engine-conformance": "1.0.0"}
    monkeypatch.setattr("engine_conformance._check.version", versions.get)
    status, text = run("check", acme_wheel())
    assert status == 2 and "for core 1.0.0, and core 1.0.1 is installed" in text


def test_another_packages_broken_metadata_stops_nothing(run, tmp_path, monkeypatch):
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[console_scripts]\nbroken\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, text = run("check", "no-such")
    assert status == 2 and "Those installed are:" in text


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (["ops.rope"], {"simulated.ops.rope", "device.ops.rope"}),
        (["device.ops.rope", "import"], {"device.ops.rope", "static.import"}),
        (["device.sampling"], {f"device.{id}" for id in RUNNING if id.startswith("sampling.")}),
    ],
)
def test_only_takes_ids_with_or_without_a_tier_and_prefixes(only, expected):
    assert set(select_checks((), only).chosen) == expected


def test_a_wrong_id_is_a_usage_error_that_suggests_near_ones(run):
    for args, text in [
        (["--only", "ops.rop"], "Did you mean ops.rope"),
        (["--only", "device.ops.rms_norm"], "Did you mean device.ops.rms-norm"),
        (["--only", "zzz"], "The prefixes are: attention,"),
        (["--only", "sampling", "--tier=static"], "Add --tier simulated or --tier device."),
        (["--only", "static.resolve"], "Add --isolated."),
        (["--only", "sampling", "--isolated"], "Add --only static.resolve."),
    ]:
        status, output = run("check", "cpu", *args)
        assert status == 2 and text in output


def test_a_partial_run_says_so_and_keeps_the_waivers_of_other_checks(run, acme_wheel, no_device):
    wheel = acme_wheel(WAIVER, ("parts.py", "def close", "def shut"))
    status, text = run("check", wheel, "--only", "static.import", "sampling")
    assert status == 0 and "PARTIAL (1 passed in static;" in text and "PASSED" not in text
    assert f"{len(CHECKS) - 1} left out by --only" in text


def test_a_partial_run_in_which_nothing_can_run_fails(run, acme_wheel, no_device):
    status, text = run("check", acme_wheel(), "--only", "sampling", "--json")
    assert (status, json.loads(text)["partial"]) == (1, True)
    test = conformance_test(acme_wheel(), only=["device.sampling"])
    assert test.pytestmark[0].args == ("tier", ["device"])
    with pytest.raises(pytest.fail.Exception, match="no /dev/acme0"):
        test("device")


def test_fail_fast_leaves_out_later_tiers(run, acme_wheel):
    status, text = run("check", acme_wheel(BANNER), "--fail-fast")
    assert status == 1 and "device: not run (left out by --fail-fast)" in text
