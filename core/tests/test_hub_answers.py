"""The hub's client against a stand-in on loopback: which commit is read, and what errors advise."""

from pathlib import Path

import pytest

from engine import LLM, ModelError, SamplingParams
from engine._settings import Settings
from engine.models.checkpoints.repository import Repository
from engine.runtime.startup.model_reader import ModelReader

from support.hub import NEW, OLD


@pytest.mark.parametrize(
    ("status", "code", "token", "advice", "not_advice"),
    [
        (403, "GatedRepo", "hf_made_up", "token's account has no access", "set HF_TOKEN"),
        (401, "GatedRepo", "", "gated: ask for access.*set HF_TOKEN", "Check the name"),
        (403, "", "hf_made_up", "token has permission", "set HF_TOKEN"),
        (401, "RepoNotFound", "hf_made_up", "still valid", "set HF_TOKEN"),
        (401, "RepoNotFound", "", "Check the name.*set HF_TOKEN", "later"),
        (404, "", "", "answered 404.*Check the name", "later"),
        (503, "", "", "answered 503.*try again later", "Check the name"),
        (429, "", "", "answered 429.*try again later", "Check the name"),
    ],
)
def test_advice_fits_the_answer(
    hub, tmp_path, monkeypatch, status, code, token, advice, not_advice
):
    hub.failure = status, code
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ModelError, match=advice) as raised:
        Repository("some/model", download_dir=str(tmp_path)).find("config.json")
    assert not_advice not in str(raised.value)


def test_a_push_during_a_start_does_not_mix_two_commits(hub, tiny_model, tiny_llm, tmp_path):
    files = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    hub.commits, hub.pushed = {OLD: files, NEW: dict.fromkeys(files, b"damaged")}, NEW
    params = SamplingParams(temperature=0, max_tokens=4)

    def start():
        with LLM("some/model", platform="cpu", download_dir=tmp_path) as llm:
            return llm.generate("Hi", params)[0].outputs[0].text

    assert start() == tiny_llm.generate("Hi", params)[0].outputs[0].text
    hub.main, hub.pushed, hub.asked = OLD, None, []
    start()
    assert hub.asked == [("main", "config.json")]
    hub.main = NEW
    with pytest.raises(ModelError, match="cannot be read as JSON"):
        start()


@pytest.mark.parametrize("code", ["EntryNotFound", ""], ids=["hub", "mirror"])
def test_a_404_is_a_file_that_the_model_lacks(
    hub, tiny_model, tiny_llm, tmp_path, monkeypatch, code
):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    files = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    del files["generation_config.json"]
    hub.commits, hub.no_file_code = {OLD: files}, code
    params = SamplingParams(temperature=0, max_tokens=4)
    with LLM("some/model", platform="cpu", download_dir=tmp_path) as llm:
        assert llm.generate("Hi", params)[0].outputs == tiny_llm.generate("Hi", params)[0].outputs

    misses = []
    settings = Settings(model="some/model", download_dir=str(tmp_path))
    for _ in range(2):
        ModelReader(settings, {}, lambda: misses.append(1)).tokenizer()
    assert misses == [1]


@pytest.mark.parametrize("failure", [(404, "RepoNotFound"), (403, ""), (503, "")])
def test_no_other_answer_is_a_file_that_the_model_lacks(hub, tmp_path, failure):
    hub.commits = {OLD: {"config.json": b"{}"}}
    repository = Repository("some/model", download_dir=str(tmp_path)).pinned("config.json")
    hub.failure = failure
    with pytest.raises(ModelError, match=f"Cannot download generation_config.*{failure[0]}"):
        repository.find("generation_config.json")
