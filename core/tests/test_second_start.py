"""A second start reads what transformers resolved from the cache, and gets the same from it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from engine import LLM, ModelError, SamplingParams
from engine._settings import Settings
from engine.runtime.startup import model_reader, start_cache
from engine.runtime.startup.model_reader import ModelReader
from engine.text.chat import render_chat

from support.families import save_family
from support.models import EOS, SMOL
from support.plugins import install_plugin

HI = [{"role": "user", "content": "Hi"}]
PARAMS = SamplingParams(max_tokens=4)
HEAVY = {"torch", "transformers"}


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(root := tmp_path_factory.mktemp("cache")))
    return root / "_start"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def torchless(plugin_folder, monkeypatch):
    source = Path(__file__).with_name("support").joinpath("torchless.py").read_text()
    install_plugin(plugin_folder, "torchless", source)
    monkeypatch.setenv("ENGINE_PLATFORM", "torchless")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read(model, packages=None, **settings):
    """The definition, its end id, the tokenizer, and whether transformers' config was needed."""
    misses = []
    reader = ModelReader(
        Settings(model=str(model), **settings), packages or {}, lambda: misses.append(1)
    )
    return *reader.definition(), reader.tokenizer(), bool(misses)


def run(*arguments):
    """What it prints, and the packages that it and its children import."""
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    imported = set(re.findall(r"import time:.*\| +(\w+)", done.stderr.decode()))
    assert "numpy" in imported
    return done.stdout.decode(), imported


@pytest.mark.parametrize("backend", ["uni", "mp"])
def test_a_second_start_imports_neither_torch_nor_transformers(torchless, tiny_model, backend):
    with LLM(tiny_model) as llm:
        expected = llm.generate("Once", PARAMS)[0].outputs[0].text
    flags = ["--prompt=Once", "--max-tokens=4", f"--distributed-executor-backend={backend}"]
    text, imported = run("-m", "engine", "generate", tiny_model, *flags)
    assert text == expected + "\n" == "fghi\n"
    assert not HEAVY & imported


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", SMOL])
def test_only_a_chat_loads_transformers(torchless, tiny_model, name):
    model = tiny_model if name == "tiny" else name
    program = f"""
import sys
from engine import LLM, SamplingParams
llm, params = LLM({model!r}), SamplingParams(max_tokens=4)
results = llm.generate(["Once é<|im_end|></s>", {{"prompt_token_ids": [5]}}], params)
assert bool({HEAVY!r} & sys.modules.keys()) == (sys.argv[1] == "first")
results += llm.chat({HI!r}, params)
print([(result.prompt_token_ids, result.outputs[0].text) for result in results])
print(llm.get_tokenizer()("Once").input_ids, type(llm.get_tokenizer()))
assert sys.argv[1] == "first" or "torch" not in sys.modules
"""
    assert run("-c", program, "first")[0] == run("-c", program, "second")[0]


@pytest.mark.slow
def test_a_second_start_still_names_a_broken_torch(tiny_model, tmp_path):
    LLM(tiny_model, platform="cpu").close()
    (tmp_path / "torch.py").write_text("raise OSError('libtoy.so: not found')")
    for backend in ("uni", "mp"):
        flags = ["--prompt=Hi", "--platform=cpu", f"--distributed-executor-backend={backend}"]
        done = subprocess.run(
            [sys.executable, "-m", "engine", "generate", tiny_model, *flags],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
            capture_output=True,
            text=True,
        )
        assert "`import torch` fails with OSError: libtoy.so" in done.stderr
        assert "--force-reinstall" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("family", ["gemma3_text", "mixtral", "phi3", "gpt2"])
def test_a_cached_definition_is_the_same(tmp_path, family):
    first, second = read(save_family(tmp_path, family)), read(tmp_path)
    assert first[:2] == second[:2]
    assert (first[3], second[3]) == (True, False)


@pytest.mark.parametrize("split", [False, True])
def test_a_cached_tokenizer_is_the_same_and_needs_its_files_no_more(folder, split):
    edit(folder / "tokenizer_config.json", split_special_tokens=split)
    (*_, first, _), (*_, second, missed) = read(folder), read(folder)
    shutil.rmtree(folder)
    assert not missed and second.eos_token_id == EOS
    assert second.encode("é</s>", True) == first.encode("é</s>", True)
    assert render_chat(second, HI) == render_chat(first, HI)


def test_every_input_is_in_the_key(folder, monkeypatch):
    read(folder)
    edit(folder / "config.json", rms_norm_eps=0.5, eos_token_id=7)
    definition, end_id, *_ = read(folder)
    assert (definition.final_norm.eps, end_id) == (0.5, 7)
    edit(folder / "tokenizer_config.json", eos_token="<s>")
    assert read(folder)[2].eos_token_id == EOS - 1
    (folder / "chat_template.jinja").write_text("{{ 'new' }}")
    assert render_chat(read(folder)[2], HI) == "new"
    assert not read(folder)[3]
    assert read(folder, {"transformers": "99"})[3] and read(folder, {"tokenizers": "99"})[3]
    monkeypatch.setattr(model_reader, "_CODE", ("models/*.py",))
    assert read(folder)[3]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        read(folder)


def test_another_tokenizer_has_its_own_record(folder, tiny_model):
    edit(folder / "tokenizer_config.json", eos_token="<s>")
    for _ in range(2):
        assert read(tiny_model)[2].eos_token_id == EOS
        assert read(tiny_model, tokenizer=str(folder))[2].eos_token_id == EOS - 1


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"silu", b"relu") + b"."]
)
def test_a_damaged_record_is_rebuilt(tiny_model, records, damage):
    expected = read(tiny_model)[0]
    for path in records.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert read(tiny_model)[::3] == (expected, True)
    assert read(tiny_model)[::3] == (expected, False)


def test_a_cache_that_cannot_be_written_is_passed_over(tiny_model, records, caplog):
    records.write_text("a file in place of the folder")
    assert read(tiny_model)[3] and read(tiny_model)[3]
    assert "ENGINE_CACHE_DIR" in caplog.text


def test_remote_code_is_not_cached(folder, records, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    (folder / "own.py").write_text(
        "from transformers import TokenizersBackend\nclass Own(TokenizersBackend): pass\n"
    )
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    edit(folder / "tokenizer_config.json", **own)
    assert type(read(folder, trust_remote_code=True)[2].pretrained).__name__ == "Own"
    assert len(list(records.iterdir())) == 1  # The definition.


@pytest.mark.parametrize(("limit", "value"), [("_MAX_RECORDS", 2), ("_MAX_BYTES", 2500)])
def test_the_least_recently_used_records_go(records, monkeypatch, limit, value):
    monkeypatch.setattr(start_cache, limit, value)
    for age, key in enumerate("ab"):
        start_cache.store_record(key, bytes(1000))
        os.utime(records / key, (age, age))
    assert start_cache.load_record("a") == bytes(1000)
    start_cache.store_record("c", bytes(1000))
    assert {path.name for path in records.iterdir()} == {"a", "c"}


@pytest.mark.slow
def test_a_server_chats_without_torch(torchless, tiny_model):
    with LLM(tiny_model) as llm:
        expected = llm.chat(HI, PARAMS)[0].outputs[0].text
    command = [sys.executable, "-m", "engine", "serve", tiny_model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving on" in line).split()[-1]
            body = {"messages": HI, "max_tokens": 4}
            answer = httpx.post(
                f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60
            )
            assert answer.json()["choices"][0]["message"]["content"] == expected
            (worker,) = psutil.Process(server.pid).children()
            for pid in (server.pid, worker.pid):
                assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
        finally:
            server.terminate()
