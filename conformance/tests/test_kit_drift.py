"""Core's side of the boundary: a change that would break a plugin fails here, by name."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

drift = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "snapshot/drift.py")))


@pytest.fixture(scope="module")
def today():
    return drift.describe()


def test_core_breaks_no_plugin_of_this_major_version(today):
    changes = drift.breaking_changes(drift.recorded(), today)
    assert not changes, "\n".join(["These changes would break a plugin:", *changes])


def test_additions_are_recorded(today):
    assert today == drift.recorded(), "Run: python conformance/snapshot/drift.py"


def test_the_snapshot_has_every_exported_name(today):
    from engine import contract, sdk

    exported = {f"contract.{name}" for name in contract.__all__} | {f"sdk.{n}" for n in sdk.__all__}
    assert {path for path in today if path.count(".") == 1} == exported


def changed(tmp_path, file, old, new):
    for package in "contract", "sdk":
        shutil.copytree(drift.CORE / "engine" / package, tmp_path / "engine" / package)
    (tmp_path / "engine/__init__.py").touch()
    path = tmp_path / "engine" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return drift.describe(tmp_path)


CLOSE = "    @abstractmethod\n    def close("
BREAKING = {
    "F2: a new abstract method": (
        ("contract/_worker.py", CLOSE, f"    @abstractmethod\n    def sleep(self): ...\n{CLOSE}"),
        "contract.Worker.sleep is a new member that plugins must implement",
    ),
    "F4: a new keyword that core passes": (
        ("contract/_worker.py", "batch: Batch) -> None", "batch: Batch, lora: int = 0) -> None"),
        "contract.Worker.forward has a new parameter, which plugins do not take: lora: int = 0",
    ),
    "a new op": (
        ("contract/_ops.py", "    def scale(", "    def conv(self, x): ...\n    def scale("),
        "contract.Ops.conv is a new member that plugins must implement",
    ),
    "a new required field": (
        ("contract/_worker.py", "    free_bytes: int\n", "    free_bytes: int\n    spare: int\n"),
        "contract.CacheBudget.spare is a new field with no default",
    ),
    "a removed field": (
        ("contract/_step.py", "    past_lens: NDArray[np.int32]\n", ""),
        "contract.Batch.past_lens was removed",
    ),
    "a changed default": (
        ("contract/_capabilities.py", "mixed_batches: bool = True", "mixed_batches: bool = False"),
        "contract.Capabilities.mixed_batches changed its default from True to False",
    ),
    "a changed constant": (
        ("contract/_step.py", "SCRATCH_BLOCK = 0", "SCRATCH_BLOCK = 1"),
        "contract.SCRATCH_BLOCK changed its value from 0 to 1",
    ),
    "a changed result": (
        ("contract/_worker.py", "fingerprint(self) -> str", "fingerprint(self) -> bytes"),
        "contract.Compiler.fingerprint changed its returns from str to bytes",
    ),
    "a removed sdk name": (
        ("sdk/__init__.py", "    from engine.sdk._batches import padded as padded\n", ""),
        "sdk.padded was removed",
    ),
    "a renamed sdk method": (
        ("sdk/_device.py", "def synchronize(", "def wait("),
        "sdk.TorchDevice.synchronize was removed",
    ),
    "a new required sdk argument": (
        (
            "sdk/_device.py",
            "config: WorkerConfig) -> None",
            "config: WorkerConfig, n: int) -> None",
        ),
        "sdk.TorchDevice.__init__ has a new parameter, which plugins do not pass: n: int",
    ),
}
HARMLESS = {
    "an optional field": (
        "contract/_worker.py",
        "    free_bytes: int\n",
        "    free_bytes: int\n    spare: int = 0\n",
    ),
    "a method with a default": ("contract/_worker.py", CLOSE, f"    def sleep(self): ...\n{CLOSE}"),
    "an optional sdk argument": (
        "sdk/_device.py",
        "config: WorkerConfig) -> None",
        "config: WorkerConfig, n: int = 0) -> None",
    ),
}


@pytest.mark.parametrize("name", BREAKING)
def test_a_breaking_change_is_named(name, today, tmp_path):
    edit, message = BREAKING[name]
    assert drift.breaking_changes(today, changed(tmp_path, *edit)) == [message]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_compatible_change_passes(name, today, tmp_path):
    api = changed(tmp_path, *HARMLESS[name])
    assert api != today
    assert drift.breaking_changes(today, api) == []
