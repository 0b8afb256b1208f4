"""What cannot travel between a rank and its parent fails that call, and hangs nobody."""

import threading

import pytest

from engine import LLM, EngineError
from engine.runtime.executors.process import RankProcess

from support.families import PROMPT, SCORED
from support.plugins import cpu_variant, install_plugin

pytestmark = pytest.mark.slow

READ_ONLY = """
from types import MappingProxyType as ReadOnly

def probe(self, host):
    return replace(super().probe(host), versions=self.ReadOnly({"sdk": "1"}))

def capabilities(self, *asked):
    return replace(super().capabilities(*asked), environments=(self.ReadOnly({"A": "b"}),))

def create_worker(self, config):
    assert config.probe.versions == {"sdk": "1"}
    return super().create_worker(config)
"""


class Arrives:
    """It is unpickled as `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self._recipe = function, arguments

    def __reduce__(self):
        return self._recipe


def test_a_plugin_may_use_any_mapping(tiny_model, tiny_llm, plugin_folder):
    install_plugin(plugin_folder, "frozen", cpu_variant(READ_ONLY))
    with LLM(tiny_model, platform="frozen") as llm:
        found, expected = (it.generate(PROMPT, SCORED)[0].outputs[0] for it in (llm, tiny_llm))
    assert found.token_ids == expected.token_ids


def test_a_message_that_cannot_travel_fails_its_call(plugin_folder):
    (plugin_folder / "unreadable.py").write_text(
        "class Answer:\n    def __reduce__(self):\n        return int, ('answer',)\n"
    )
    rank = RankProcess({})

    def echo(value):
        rank.call("__setattr__", "kept", value).result(60)
        return rank.call("__getattribute__", "kept").result(60)

    try:
        for value, cause in [
            (threading.Lock(), "cannot pickle '_thread.lock'"),
            (Arrives(int, "call"), "invalid literal.*'call'"),
            (Arrives(threading.Event), "cannot pickle '_thread.lock'"),
            (Arrives(__import__("unreadable").Answer), "invalid literal.*'answer'"),
        ]:
            with pytest.raises(EngineError, match=cause):
                echo(value)
            assert echo(7) == 7
    finally:
        rank.close()
