"""A model runs by whichever rung a platform's features allow, or is refused by name."""

import json
import logging
from functools import cache

import pytest

from engine import LLM, EngineError
from engine.contract import Feature, Unsupported
from engine.models.ladder.lowering import Rung, rung

from support.families import PROMPT, SCORED, definition_of, plan, published, save_family
from support.models import assert_matches, load_reference
from support.plugins import cpu_variant, install_plugin

# Its worker's ops have nothing that the option `features` leaves out, and note the weights' roles.
PLUGIN = """
options = {"features": Option(default="", help=""), "largest_head": Option(default="999", help="")}
roles = {}

def capabilities(self, probe, model, config):
    if model.layers[0].head_size > int(config.options["largest_head"]):
        raise Unsupported("Its heads are too large.")
    features = frozenset(map(Feature, config.options["features"].split()))
    return replace(super().capabilities(probe, model, config), features=features)

def create_worker(self, config):
    from types import SimpleNamespace
    from engine import sdk
    protocols = {
        "experts": ExpertOps,
        "primitives": PrimitiveOps,
        "routed_experts": RoutedExpertOps,
        "latent_attention": LatentOps,
        "tensor_parallel": ParallelOps,
    }
    device, features = sdk.TorchDevice(config), config.capabilities.features
    declared = [Ops, *(protocols[name] for name in protocols if name in features)]
    whole = sdk.TorchOps(device)

    def noting(op):
        def call(*arguments):
            if isinstance(arguments[0], Weight) and arguments[0].role:
                self.roles[arguments[0].name.split("+")[0]] = arguments[0].role
            return op(*arguments)
        return call

    names = [name for protocol in declared for name in vars(protocol) if name[0] != "_"]
    ops = SimpleNamespace(**{name: noting(getattr(whole, name)) for name in names})
    attention, compiler = self.create_attention(config), self.create_compiler(config)
    return sdk.TorchWorker(device, attention, compiler, ops=ops)
"""
SMALL = {"max_model_len": 64, "max_num_batched_tokens": 24}
RELEASE_1_0 = "experts torch_modules tensor_parallel"


@pytest.fixture(autouse=True)
def _plugin(plugin_folder):
    install_plugin(plugin_folder, "partial", cpu_variant(PLUGIN))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


def having(features, **options):
    return SMALL | {"platform_option": {"features": features, **options}}


def run(model, settings):
    with LLM(model, platform="partial", **settings) as llm:
        assert_matches(load_reference(model), llm.generate(PROMPT, SCORED)[0], tolerance=1e-3)


@pytest.mark.parametrize(
    ("family", "features", "expected", "used"),
    [
        *(
            (family, "", Rung.OWN_OPS, "")
            for family in ("granite", "smollm3", "glm4", "ministral", "olmo3", "mistral3")
        ),
        ("gemma4_unified", "", Rung.OWN_OPS, ""),
        ("mixtral", "experts routed_experts primitives", Rung.OWN_OPS, "experts"),
        ("mixtral", "routed_experts primitives", Rung.OWN_OPS, "routed_experts primitives"),
        ("deepseek_v3", "routed_experts primitives", Rung.REWRITE, "routed_experts primitives"),
        ("glm4_moe_lite", "routed_experts primitives", Rung.REWRITE, "routed_experts primitives"),
        ("mixtral", "primitives", Rung.PRIMITIVES, "primitives"),
        ("gpt_oss", "primitives attention_sinks", Rung.PRIMITIVES, "primitives attention_sinks"),
        ("mixtral", "torch_modules", Rung.TORCH, "torch_modules"),
        *(
            (family, RELEASE_1_0, Rung.TORCH, "torch_modules")
            for family in ("deepseek_v3", "glm4_moe", "minimax_m2", "gemma4", "gemma4_moe")
        ),
    ],
)
def test_each_rung_matches_transformers(saved, caplog, family, features, expected, used):
    model = plan(saved(family), "partial", **having(features)).model
    assert model.requires == set(used.split())
    assert rung(definition_of(saved(family)), model)[0] == expected
    assert not any(layer.cache_group or layer.latent_size for layer in model.layers)
    with caplog.at_level(logging.INFO, "engine"):
        run(saved(family), having(features))
    assert f"on partial takes rung {expected.value}" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("features", ["primitives", "torch_modules"])
def test_the_lower_rungs_over_two_ranks(saved, plugin_folder, monkeypatch, features):
    monkeypatch.setenv("PYTHONPATH", str(plugin_folder))
    run(saved("deepseek_v3"), having(f"{features} tensor_parallel") | {"tensor_parallel_size": 2})


@pytest.mark.parametrize(
    ("family", "features", "missing"),
    [
        ("mixtral", "", "experts"),
        ("deepseek_v3", "experts", "primitives, routed_experts"),
        ("gpt_oss", RELEASE_1_0, "attention_sinks"),
        ("qwen3_5", RELEASE_1_0, "causal_conv, gated_delta_rule"),
        ("nemotron_h", "primitives causal_conv", "selective_scan"),
    ],
)
def test_what_no_rung_reaches_is_refused_without_the_weights(tmp_path, family, features, missing):
    settings = {"model_type": family} if family == "mixtral" else published(family)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(Unsupported, match=rf"partial cannot run \w+, which needs {missing}\."):
        LLM(tmp_path, platform="partial", **having(features))


def test_a_platform_that_refuses_the_best_form_is_offered_the_plainest(saved):
    def layer(largest_head):
        settings = having(" ".join(Feature), largest_head=largest_head)
        return plan(saved("deepseek_v3"), "partial", **settings).model.layers[0]

    best, plain = layer("48"), layer("32")
    assert (best.kv_heads, best.head_size, best.latent_size) == (1, 48, 32)
    assert (plain.kv_heads, plain.head_size, plain.latent_size) == (4, 32, None)
    with pytest.raises(Unsupported, match="too large"):
        layer("16")


@pytest.mark.parametrize(
    ("family", "length", "groups"),
    [("gpt_oss", 64, [1, 0]), ("mistral", 64, [0, 0]), ("gpt_oss", 12, None), ("llama", 64, None)],
)
def test_cache_groups_are_used_where_a_window_leaves_blocks_behind(saved, family, length, groups):
    model = plan(saved(family), "cpu", max_model_len=length).model
    assert (Feature.CACHE_GROUPS in model.requires) == bool(groups)
    assert [layer.cache_group for layer in model.layers] == (groups or [0, 0])


def test_longrope_without_rope_positions_takes_the_long_factors_and_says_so(saved, caplog):
    run(saved("phi3"), having(""))
    assert "give --max-model-len 16" in caplog.text


def test_the_torch_reference_does_not_ignore_quantization(saved, plugin_folder):
    body = """
    def capabilities(self, *given):
        features = frozenset({Feature.TORCH_MODULES})
        return replace(super().capabilities(*given), features=features, quantizations=("int8",))
    """
    install_plugin(plugin_folder, "rounding", cpu_variant(body))
    with pytest.raises(EngineError, match="does not apply --quantization"):
        plan(saved("glm4_moe"), "rounding", quantization="int8")


def test_weights_say_what_they_are_for(saved):
    run(saved("glm4_moe"), having("primitives routed_experts"))
    import engine_partial

    assert engine_partial.Platform.roles == {
        "model.embed_tokens.weight": "embedding",
        "lm_head.weight": "head",
        "model.layers.1.mlp.gate.weight": "router",
        "model.layers.1.mlp.experts.0.gate_proj.weight": "experts",
        "model.layers.1.mlp.experts.0.down_proj.weight": "experts",
    }
