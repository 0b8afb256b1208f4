"""A file that the hub cannot be asked for is not a file that the model lacks."""

import json

import pytest
from huggingface_hub import constants, file_download

from engine import ModelError
from engine.models.checkpoints.repository import Repository
from engine.models.checkpoints.weight_files import weight_files

COMMIT, ADVICE = "a" * 40, "generation_config.json"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture(params=["ConnectError", "ProxyError"])
def cached(tmp_path, monkeypatch, request):
    """The cache's folder for a model of which only config.json was downloaded."""

    def unreachable(**_):
        raise getattr(file_download.httpx2, request.param)("no route")

    monkeypatch.setattr(file_download, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    folder = tmp_path / "models--some--model"
    write(folder / "refs/main", COMMIT)
    write(folder / "snapshots" / COMMIT / "config.json", "{}")
    return folder


@pytest.fixture
def repository(cached):
    return Repository("some/model", download_dir=str(cached.parent))


def test_an_outage_is_named(repository):
    assert repository.read_json("config.json") == {}
    with pytest.raises(ModelError, match=f"Cannot download {ADVICE}.*network"):
        repository.find(ADVICE)
    with pytest.raises(ModelError, match=r"Cannot download model\.safetensors .*network"):
        weight_files(repository)


def test_offline_the_cache_is_all_there_is(repository, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert repository.find(ADVICE) is None


def test_a_file_that_is_cached_as_missing(repository, cached):
    write(cached / ".no_exist" / COMMIT / ADVICE)
    assert repository.find(ADVICE) is None


def test_a_file_that_the_cached_listing_lacks(repository, cached):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    entry = TreeCacheEntry(size=2, blob_id="b" * 40)
    write_tree_cache(str(cached), COMMIT, {"config.json": entry, "model.safetensors": entry})
    assert repository.find(ADVICE) is None
    with pytest.raises(ModelError, match="Cannot download"):
        repository.find("model.safetensors")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_cached_shards_need_no_hub(repository, cached, name):
    snapshot = cached / "snapshots" / COMMIT
    write(snapshot / f"{name}.index.json", json.dumps({"weight_map": {"w": f"1-{name}"}}))
    with pytest.raises(ModelError, match=f"Cannot download 1-{name}"):
        weight_files(repository)
    write(snapshot / f"1-{name}")
    assert weight_files(repository) == [snapshot / f"1-{name}"]
