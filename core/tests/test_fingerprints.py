"""What the compile cache's key depends on."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from engine import sdk
from engine._settings import Settings
from engine.contract import Feature
from engine.models.checkpoints.repository import Repository
from engine.models.config import read_config
from engine.models.registry import define
from engine.models.source import model_source
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.startup.planning import plan_worker
from engine.sdk import _compile_cache


@pytest.fixture
def definition(tiny_model):
    return define(read_config(Repository(tiny_model)), Repository(tiny_model))


def test_the_order_of_a_set_is_not_in_the_fingerprint(definition):
    def fingerprint(*features):
        class Ordered(frozenset):  # The order of a real one follows the process's hash seed.
            def __iter__(self):
                return iter(features)

        spec = replace(definition.spec, requires=Ordered(features))
        return model_source(replace(definition, spec=spec), None, 64).fingerprint

    a, b = Feature.EXPERTS, Feature.OVERLAP
    assert fingerprint(a, b) == fingerprint(b, a) != fingerprint(a)


def test_cores_version_and_the_sdks_code_are_in_the_key(definition, tmp_path, monkeypatch):
    config = plan_worker(Settings(model="any"), select_platform(this_host(), "cpu"), definition)

    def key():
        _compile_cache._code_digest.cache_clear()
        found = sdk.compile_cache_dir(
            config, model_source(definition, None, 64), sdk.EagerCompiler()
        )
        _compile_cache._code_digest.cache_clear()
        return found

    copy = shutil.copytree(Path(sdk.__file__).parent, tmp_path / "sdk")
    monkeypatch.setattr(_compile_cache, "__file__", str(copy / "_compile_cache.py"))
    first = key()
    assert key() == first
    (copy / "_ops.py").write_text("changed")
    second = key()
    monkeypatch.setattr("importlib_metadata.version", lambda name: "9.9")
    assert len({first, second, key()}) == 3
