"""A change that would break a plugin or a user of this major version fails here, by name."""

import importlib
import shutil
from pathlib import Path

import pytest
from pydantic import BaseModel

import engine
import engine_conformance
from engine import contract, sdk

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "snapshot")
    drift, interfaces = map(importlib.import_module, ["drift", "interfaces"])


@pytest.fixture(scope="module")
def today():
    return drift.describe()


def test_nothing_of_this_major_version_is_broken(today):
    if changes := drift.breaking_changes(drift.recorded(), today):
        pytest.fail(drift.refusal(changes), pytrace=False)


def test_additions_are_recorded(today):
    assert today == drift.recorded(), "Run: python conformance/snapshot/drift.py"


@pytest.mark.parametrize("module", [engine, contract, sdk, engine_conformance])
def test_the_snapshot_has_just_the_exported_names(module, today):
    names = {
        path.rpartition(".")[2] for path in today if path.rpartition(".")[0] == module.__name__
    }
    assert names == set(module.__all__)


def test_the_script_refuses_to_record_a_break(today, tmp_path, monkeypatch):
    snapshot = tmp_path / "v1.json"
    snapshot.write_text(before := '{"engine serve --gone": {}}')
    monkeypatch.setattr(drift, "SNAPSHOT", snapshot)
    monkeypatch.setattr(drift, "describe", lambda: today)
    monkeypatch.setattr("sys.argv", ["drift.py"])
    with pytest.raises(SystemExit, match="engine serve --gone was removed"):
        drift.main()
    assert snapshot.read_text() == before
    monkeypatch.setattr("sys.argv", ["drift.py", "--accept-breaking"])
    drift.main()
    assert drift.recorded() == today


CLOSE, BYTES = "    @abstractmethod\n    def close(", "    free_bytes: int\n"
DEVICE = "sdk/_device.py", "config: WorkerConfig) -> None"
# Planted in one copy of core: what each change is reported as, then the file, old and new text.
# fmt: off
BREAKING = [
    ("engine.contract.Worker.sleep is new and required",
     "contract/_worker.py", CLOSE, f"    @abstractmethod\n    def sleep(self): ...\n{CLOSE}"),
    ("engine.contract.Worker.forward has a new parameter, which plugins do not take: n: int = 0",
     "contract/_worker.py", "batch: Batch) -> None", "batch: Batch, n: int = 0) -> None"),
    ("engine.contract.Ops.conv is new and required",
     "contract/_ops.py", "    def scale(", "    def conv(self, x): ...\n    def scale("),
    ("engine.contract.CacheBudget.spare is new and required",
     "contract/_worker.py", BYTES, f"{BYTES}    spare: int\n"),
    ("engine.contract.Batch.past_lens was removed",
     "contract/_step.py", "    past_lens: NDArray[np.int32]\n", ""),
    ("engine.contract.Capabilities.mixed_batches changed its default from True to False",
     "contract/_capabilities.py", "mixed_batches: bool = True", "mixed_batches: bool = False"),
    ("engine.contract.SCRATCH_BLOCK changed its value from 0 to 1",
     "contract/_step.py", "SCRATCH_BLOCK = 0", "SCRATCH_BLOCK = 1"),
    ("engine.contract.Compiler.fingerprint changed its returns from str to bytes",
     "contract/_worker.py", "fingerprint(self) -> str", "fingerprint(self) -> bytes"),
    ("engine.sdk.token_slots was removed",
     "sdk/__init__.py", "import token_slots as token_slots", "import token_slots as _slots"),
    ("engine.sdk.TorchDevice.synchronize was removed",
     "sdk/_device.py", "def synchronize(", "def wait("),
    ("engine.sdk.TorchDevice.__init__ has a new parameter, which callers do not pass: n: int",
     *DEVICE, "config: WorkerConfig, *, n: int) -> None"),
    ("engine.LLM.__exit__ was removed", "_llm.py", "def __exit__(", "def _exit("),
    ("engine.LLM.chat no longer takes add_generation_prompt: bool = True",
     "_llm.py", "add_generation_prompt: bool = True", "add_generation_prompt: bool = False"),
    ("engine.SamplingParams.max_tokens changed its default from 16 to 32",
     "_params.py", "max_tokens: int | None = 16", "max_tokens: int | None = 32"),
    ("engine.Logprob.rank changed its position from 1 to 2",
     "_outputs.py", "    rank: int\n", "    decoded_token: str | None\n    rank: int\n"),
    ("engine.Logprob.decoded_token changed its position from 2 to 1", "_outputs.py", "", ""),
    ("engine.CompletionOutput.finish_reason changed its field from Literal['stop', 'length'] | None"
     " to Literal['end', 'length'] | None", "_outputs.py", 'Literal["stop"', 'Literal["end"'),
    ("engine.ConfigError changed its bases from ['EngineError', 'ValueError'] to ['EngineError']",
     "_errors.py", "ConfigError(EngineError, ValueError)", "ConfigError(EngineError)"),
    ("variable ENGINE_PLATFORM was removed",
     "platforms/selection.py", '"ENGINE_PLATFORM"', '"ENGINE_DEVICE"'),
]
HARMLESS = [
    ("contract/_worker.py", BYTES, f"{BYTES}    spare: int = 0\n"),
    ("contract/_worker.py", CLOSE, f"    def sleep(self): ...\n{CLOSE}"),
    ("contract/_capabilities.py", "    block_size: int\n", "    block_size: int = 16\n"),
    (*DEVICE, "config: WorkerConfig, n: int = 0) -> None"),
    ("_llm.py", "add_generation_prompt: bool", "priority: int = 0, add_generation_prompt: bool"),
    ("_outputs.py", "FinishReason", "_Why"),
]
# fmt: on


def edited(folder, edits):
    shutil.copytree(drift.CORE / "engine", folder / "engine", ignore=lambda *_: ["__pycache__"])
    for file, old, new in edits:
        path = folder / "engine" / file
        assert old in path.read_text(), (file, old)
        path.write_text(path.read_text().replace(old, new))
    return drift.describe(folder)


def test_each_breaking_edit_of_the_source_is_named(today, tmp_path):
    changes = drift.breaking_changes(today, edited(tmp_path, [edit for _, *edit in BREAKING]))
    assert sorted(changes) == sorted(message for message, *_ in BREAKING)


def test_compatible_edits_only_need_recording(today, tmp_path):
    api = edited(tmp_path, HARMLESS)
    assert api != today
    assert drift.breaking_changes(today, api) == []


def test_each_breaking_change_of_an_interface_is_named(today, monkeypatch):
    parser, kit_parser = interfaces.cli._parser(), interfaces.kit_cli._parser()
    serve = parser._actions[-1].choices["serve"]
    flags = serve._option_string_actions
    serve._actions.remove(flags["--host"])
    flags["--dtype"].choices = [*(set(flags["--dtype"].choices) - {"half"}), "float8"]
    serve.add_argument("--licence", required=True)
    serve.add_argument("--harmless")
    kit_parser._actions[-1].choices["check"]._option_string_actions["--timeout"].default = 5
    monkeypatch.setattr(interfaces.cli, "_parser", lambda: parser)
    monkeypatch.setattr(interfaces.kit_cli, "_parser", lambda: kit_parser)
    monkeypatch.setattr(interfaces.Settings.__dataclass_fields__["max_logprobs"], "default", 5)
    monkeypatch.setattr(interfaces.ServerSettings.__dataclass_fields__["port"], "default", 80)
    monkeypatch.delitem(interfaces.RUNNING_CHECKS, "ops.rope")
    monkeypatch.setattr(interfaces, "as_json", lambda report: '{"target": "", "passed": true}')
    monkeypatch.setattr("engine.server.metrics._SchedulerState.collect", lambda self: [])

    class Body(BaseModel):
        tokens: list[str]
        style: str
        harmless: int = 0

    app = interfaces.create_app(interfaces.ServerSettings(), interfaces.ServerState())
    app.router.routes[:] = [r for r in app.routes if r.path not in ("/detokenize", "/tokenize")]

    @app.post("/detokenize")
    def detokenize(body: Body): ...

    monkeypatch.setattr(interfaces, "create_app", lambda *_: app)
    assert drift.breaking_changes(today, drift.describe()) == [
        "LLM keyword max_logprobs changed its default from 20 to 5",
        "POST /detokenize model was removed",
        "POST /detokenize style is new and required",
        "POST /detokenize tokens no longer accepts integer[]",
        "POST /tokenize was removed",
        "check ops.rope was removed",
        "engine serve --dtype no longer accepts half",
        "engine serve --host was removed",
        "engine serve --licence is new and required",
        "engine serve --port changed its default from 8000 to 80",
        "engine-conformance check --timeout changed its default from 120.0 to 5",
        "kit report tiers was removed",
        "metric vllm:kv_cache_usage_perc was removed",
        "metric vllm:num_preemptions was removed",
        "metric vllm:num_requests_running was removed",
        "metric vllm:num_requests_waiting was removed",
    ]
