"""A change that would break a plugin or a user of this major version fails here, by name."""

import importlib
import json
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
    assert drift.RELEASES[0].name == "snapshot-1.0.json"
    if message := drift.refusal(today):
        pytest.fail(message, pytrace=False)


def test_additions_are_recorded(today):
    assert today == drift.read(drift.SNAPSHOT), "Run: python conformance/snapshot/drift.py"


@pytest.mark.parametrize("module", [engine, contract, sdk, engine_conformance])
def test_the_snapshot_has_just_the_exported_names(module, today):
    names = {
        path.rpartition(".")[2] for path in today if path.rpartition(".")[0] == module.__name__
    }
    assert names == set(module.__all__)


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Runs the script on a surface, with these changes accepted, and gives what it recorded."""

    def run(api, *accepted):
        monkeypatch.setattr(drift, "RELEASES", drift.RELEASES[-1:])
        monkeypatch.setattr(drift, "SNAPSHOT", tmp_path / "v1.json")
        monkeypatch.setattr(drift, "ACCEPTED", tmp_path / "accepted.toml")
        monkeypatch.setattr(drift, "describe", lambda: api)
        monkeypatch.setattr("sys.argv", ["drift.py"])
        drift.ACCEPTED.write_text("".join(f'"{change}" = "Harmless."\n' for change in accepted))
        drift.main()
        return drift.read(drift.SNAPSHOT)

    return run


def test_an_override_accepts_just_the_change_that_it_names(record):
    api = drift.read(drift.RELEASES[-1])
    del api["engine serve --host"], api["engine serve --port"]
    host, port = (f"engine serve --{flag} was removed" for flag in ("host", "port"))
    with pytest.raises(SystemExit, match=rf"version 1 .*:\n  {port}$"):
        record(api, host)
    assert not drift.SNAPSHOT.exists()
    assert record(api, host, port) == api
    with pytest.raises(SystemExit, match=r"not made.*\n  engine.LLM was removed$"):
        record(api, host, port, "engine.LLM was removed")
    # It is the release that counts, and not the last recording.
    with pytest.raises(SystemExit, match=host):
        record(api)


def test_what_no_release_has_had_may_still_change(record):
    released = drift.read(drift.RELEASES[-1])
    record(released | {"engine serve --draft": {}})
    assert record(released) == released


CLOSE, BYTES = "    @abstractmethod\n    def close(", "    free_bytes: int\n"
DEVICE = "sdk/_device.py", "config: WorkerConfig) -> None"
ACTIVATIONS, DTYPES = '"gelu_tanh", "relu"]\n', '"float16", "bfloat16"]\n'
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
     "sdk/__init__.pyi", "import token_slots as token_slots", "import token_slots as _slots"),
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
    ("engine.CompletionOutput.finish_reason changed its field"
     " from Literal['stop', 'length', 'abort'] | None to Literal['end', 'length', 'abort'] | None",
     "_outputs.py", 'Literal["stop"', 'Literal["end"'),
    ("engine.ConfigError changed its bases from ['EngineError', 'ValueError'] to ['EngineError']",
     "_errors.py", "ConfigError(EngineError, ValueError)", "ConfigError(EngineError)"),
    ("engine.contract.Activation has the new value 'mish', which is behind no new Feature",
     "contract/_ops.py", ACTIVATIONS, '"gelu_tanh", "relu", "mish"]\n'),
    ("engine.contract.DType has the new value 'fp8', which is behind no new Feature",
     "contract/_capabilities.py", DTYPES,
     '"float16", "bfloat16", "fp8"]\n"""`fp8` needs `Feature.EXPERTS`."""\n'),
    ("engine.sdk.TorchOps.softmax was removed", "sdk/_primitives.py", "def softmax(", "def _soft("),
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
    ("contract/_capabilities.py", "    EXPERTS =", '    MISH = "mish"\n    EXPERTS ='),
    ("contract/_ops.py", ACTIVATIONS,
     '"gelu_tanh", "relu", "mish"]\n"""`mish` needs `Feature.MISH`."""\n'),
    ("contract/_ops.py", '"router", "experts"]', '"router", "experts", "adapter"]'),
    ("sdk/_device.py", "class TorchDevice:", "class _Base: ...\nclass TorchDevice(_Base):"),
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


def test_each_breaking_change_of_a_response_or_an_exit_status_is_named(today):
    changed = {path: entry for path, entry in today.items() if "chunk.usage" not in path}
    changed["response /tokenize 200.count"] = {"types": ["string"]}
    changed["response /tokenize 200.harmless"] = {"types": ["string"]}
    changed["exit status of engine generate with a bad line"] = {"status": 0}
    assert drift.breaking_changes(today, changed) == [
        "exit status of engine generate with a bad line changed its status from 1 to 0",
        "response /tokenize 200.count changed its types from ['number'] to ['string']",
        "response /v1/chat/completions 200 stream chunk.usage was removed",
        "response /v1/completions 200 stream chunk.usage was removed",
    ]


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
    as_json = interfaces.as_json
    monkeypatch.setattr(
        interfaces,
        "as_json",
        lambda report: json.dumps(
            {k: v for k, v in json.loads(as_json(report)).items() if k != "tiers"}
        ),
    )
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
