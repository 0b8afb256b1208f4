"""The cache of packed weights."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import LLM, SamplingParams

SCRIPT = """
import json, sys
from engine import LLM, SamplingParams
with LLM(sys.argv[1], platform="native", platform_option={"threads": sys.argv[2]}) as llm:
    (result,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))
heavy = sorted({"torch", "transformers"} & set(sys.modules))
print(json.dumps([result.outputs[0].token_ids, heavy]))
"""


def logprobs(model, **settings):
    with LLM(model, platform="native", **settings) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=3)
        return llm.generate("Hello", params)[0].outputs[0].logprobs


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/native/*/*"))


def test_a_second_start_loads_neither_torch_nor_transformers(llama):
    with LLM(llama, platform="native") as llm:
        (first,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))
    second = subprocess.check_output([sys.executable, "-c", SCRIPT, llama, "3"])
    assert json.loads(second) == [first.outputs[0].token_ids, []]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-3],
        lambda data: data[: len(data) // 16 * 8],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[4096:8192] + data[:4096] + data[8192:],
        lambda data: data.replace(b'"silu"', b'"relu"'),
    ],
)
def test_a_damaged_entry_is_packed_again(llama, tmp_path, caplog, damage):
    expected = logprobs(llama)
    (entry,) = entries(tmp_path)
    whole = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(whole))
    assert logprobs(llama) == expected
    assert "Packing the weights again" in caplog.text and entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_a_warning(llama, tmp_path, caplog, monkeypatch):
    expected = logprobs(llama)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "file"))
    assert logprobs(llama) == expected
    assert "The weights are not cached" in caplog.text


def test_the_four_most_recently_used_entries_are_kept(llama, tmp_path):
    logprobs(llama)
    (favourite,) = entries(tmp_path)
    written = favourite.stat().st_ino
    for length in range(60, 65):
        logprobs(llama, max_model_len=length)
        logprobs(llama)
    assert len(entries(tmp_path)) == 4 and favourite.stat().st_ino == written


def test_starts_at_one_time_pack_once_and_replace_a_partial_file(tmp_path):
    from engine_native import _compile_cache

    (tmp_path / "partial").write_bytes(bytes(100))
    packed = []

    def write(file):
        packed.append(file.write(b"weights"))
        time.sleep(0.1)
        return {"calls": []}

    with ThreadPoolExecutor(4) as pool:
        found = list(
            pool.map(lambda _: _compile_cache.load_or_create(tmp_path / "key", write), range(4))
        )
    assert [(plan, bytes(weights)) for plan, weights in found] == [({"calls": []}, b"weights")] * 4
    assert len(packed) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["key", "lock"]


def test_the_interpreter_may_exit_while_a_thread_is_in_the_kernels():
    code = """
import threading, time
import numpy as np
from engine_native._kernels import Backend, Codes, FloatType, Layout

def pack():
    backend = Backend("portable", 2, False)
    layout = Layout(64, 512, 16, codes=Codes.uint8, group=512)
    source, out = np.zeros(64 * 512 * 4, np.uint8), np.zeros(layout.bytes, np.uint8)
    while True:
        backend.pack(source, FloatType.float32, layout, out)

threading.Thread(target=pack, daemon=True).start()
time.sleep(0.05)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
