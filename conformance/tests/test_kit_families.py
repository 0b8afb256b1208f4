"""`engine-conformance families`: what it says of each family is what core would do."""

import json
from dataclasses import replace
from functools import cache

import pytest

from engine.contract import Feature, Unsupported
from engine.models.registry import FAMILIES
from engine_conformance._cli import main
from engine_conformance._core_models import defined
from engine_conformance._families._listing import Family, Listing, as_text
from engine_conformance._families._planning import OTHERS, examples, placed
from engine_conformance._running._runner import find_platform
from engine_conformance._template import write_plugin

from support.published import PUBLISHED

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models():
    return examples()


@cache
def cpu():
    return find_platform("cpu", False, {})


def declaring(*features, widest_head=1024):
    under_test = replace(cpu(), platform=type(cpu().platform)())
    declared = under_test.platform.capabilities

    def capabilities(probe, model, config):
        if any(layer.head_size > widest_head for layer in model.layers):
            raise Unsupported("Its heads are too wide.")
        return replace(declared(probe, model, config), features=frozenset(map(Feature, features)))

    under_test.platform.capabilities = capabilities
    return under_test


def test_each_family_of_core_has_an_example_that_needs_what_its_published_model_does(
    models, tmp_path
):
    assert list(models) == [*FAMILIES, OTHERS]
    assert models[OTHERS].spec.requires == {Feature.TORCH_MODULES}
    for settings in PUBLISHED.values():
        family = settings.get("text_config", settings)["model_type"]
        assert defined(settings, str(tmp_path)).spec.requires <= models[family].spec.requires, (
            family
        )


@pytest.mark.parametrize("declared", [(), ("torch_modules",), ("primitives",), ("experts",)])
def test_the_named_features_make_each_family_run_and_lift_it(models, declared):
    for name in FAMILIES:
        before = placed(declaring(*declared), name, models[name])
        assert (before["rung"] is None) == bool(before["needs"])
        assert placed(declaring(*declared, *before["needs"]), name, models[name])["rung"]
        lifted = declaring(*declared, *before["needs"], *before["lifted_by"])
        assert placed(lifted, name, models[name])["rung"] == 1


def test_a_platforms_own_refusal_is_quoted(models):
    under_test = declaring(*Feature, widest_head=192)
    families = [Family(**placed(under_test, n, models[n])) for n in ("gemma3_text", "deepseek_v3")]
    text = as_text([Listing(platform="acme", simulated=False, families=families)])
    assert "refused: Its heads are too wide.\n      gemma3_text" in text
    assert "for rung 1, add Feature.LATENT_ATTENTION\n      deepseek_v3" in text


def test_the_command_asks_the_simulation_where_there_is_no_device(tmp_path, capsys):
    write_plugin("acme", tmp_path)
    assert main(["families", str(tmp_path), "--json"]) == 0
    (platform,) = json.loads(capsys.readouterr().out)["platforms"]
    rungs = {family["name"]: family["rung"] for family in platform["families"]}
    assert platform["simulated"]
    assert (rungs["llama"], rungs[OTHERS], rungs["gpt_oss"]) == (1, 4, None)


def test_a_plugin_that_cannot_be_asked_says_why(acme_wheel, capsys):
    assert main(["families", acme_wheel()]) == 1
    assert "no /dev/acme0" in capsys.readouterr().err
    assert main(["families", acme_wheel(("__init__.py", "# top", "1 / 0"))]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
