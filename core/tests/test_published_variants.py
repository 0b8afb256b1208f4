"""Configurations that differ from the publisher's in ways that change no result."""

import json

import pytest

from support.families import definition_of, published


def defined(folder, family, **changes):
    (folder / "config.json").write_text(json.dumps(published(family, **changes)))
    return definition_of(folder)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_a_layer_for_multi_token_prediction_that_is_turned_off_is_passed_over(tmp_path, family):
    unused = defined(tmp_path, family, num_nextn_predict_layers=0).unused
    assert [name for name in unused if name.startswith("layers.")] == ["layers.2."]


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_a_ministral_that_is_named_a_mistral(tmp_path, model_type):
    names = {"model_type": model_type, "architectures": ["MistralForCausalLM"]}
    layers = defined(tmp_path, "ministral", **names).spec.layers
    assert [layer.window for layer in layers] == [None, 12]
