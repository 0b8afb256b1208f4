import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINE_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        patch.delenv("ENGINE_PLATFORM", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_model):
    from engine import LLM

    with LLM(tiny_model, platform="cpu") as llm:
        yield llm


@pytest.fixture
def plugin_folder(tmp_path, monkeypatch):
    """A folder on the path, for `install_plugin`."""
    import sys

    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        # Only if it is this file: a stand-in for torch must not unload the real one.
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from support.hub import serving_hub

    with serving_hub(monkeypatch, tmp_path) as server:
        yield server
