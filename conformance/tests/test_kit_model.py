"""`--model`: sound plugins pass, and a planted fault is traced to its layer and op."""

import importlib
import json
import pickle
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoConfig

from engine import sdk
from engine.contract import Host
from engine_conformance._cli import main
from engine_conformance._real_model import _checks
from engine_conformance._real_model._preparing import prepare
from engine_conformance._results import UsageError
from engine_conformance._running import MODEL_CHECKS
from engine_conformance._running._checks._real_model import MODEL_FILE
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._platform import PlatformUnderTest
from engine_conformance._running._runner import find_platform, run_check
from engine_conformance._template import write_plugin

from support.families import save_family
from support.models import save_tiny_model
from support.plugins import HAS_NATIVE
from support.pooling import save_embedder

slow = pytest.mark.slow
needs_native = pytest.mark.skipif(not HAS_NATIVE, reason="it is not built")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Only its config.json: three layers, stored in bfloat16."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", num_hidden_layers=3, vocab_size=1000, **sizes)
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return folder


@pytest.fixture
def template(request, tmp_path, monkeypatch):
    write_plugin("acme", tmp_path / "plugin", getattr(request, "param", "torch"))
    monkeypatch.syspath_prepend(tmp_path / "plugin/src")
    platform = importlib.import_module("engine_acme").engine_platform()
    probe = platform.probe_simulation(Host())
    yield PlatformUnderTest(name="acme", platform=platform, probe=probe, simulate=True, options={})
    for name in [name for name in sys.modules if name.startswith("engine_acme")]:
        del sys.modules[name]


@pytest.fixture
def certify(tmp_path, monkeypatch):
    """Gives the first finding of the checks, or None."""
    monkeypatch.setattr(_checks, "send", lambda message: None)

    def run(under_test, model, real_weights=False):
        folder = tmp_path / "run"
        folder.mkdir()
        (folder / MODEL_FILE).write_bytes(pickle.dumps(prepare(str(model), real_weights, folder)))
        harness = Harness(under_test, folder)
        outcomes = (run_check(harness, check) for check in MODEL_CHECKS.values())
        return next((outcome.findings[0] for outcome in outcomes if outcome.findings), None)

    return run


def with_ops(under_test, ops_class):
    """The template, with ops of its own."""
    platform = under_test.platform

    def create_worker(config):
        device = sdk.TorchDevice(config)
        parts = platform.create_attention(config), platform.create_compiler(config)
        return sdk.TorchWorker(device, *parts, ops=ops_class(device))

    platform.create_worker = create_worker
    return under_test


def declaring(under_test, **changes):
    declared = under_test.platform.capabilities
    under_test.platform.capabilities = lambda *given: replace(declared(*given), **changes)
    return under_test


class WrongMatrix(sdk.TorchOps):
    def matrix(self, weight):
        matrix = super().matrix(weight)
        if "layers.1.mlp.down_proj" in weight.name:
            matrix[:, -8:] = 0
        return matrix


class WrongRope(sdk.TorchOps):
    def rope(self, q, k, cos, sin):
        return super().rope(q, k, cos, -sin)


class Overflow(sdk.TorchOps):
    def gated_activation(self, x, kind):
        return super().gated_activation(x, kind) * torch.inf


class WrappedIds(sdk.TorchOps):
    def embedding(self, ids, matrix):
        return super().embedding(ids % 512, matrix)


class ThroughNumpy(sdk.TorchOps):
    def constant(self, weight):
        return torch.from_numpy(weight.read().numpy()).to(self.device.dtype)


@pytest.mark.parametrize("template", ["torch", pytest.param("numpy", marks=slow)], indirect=True)
def test_the_template_passes(certify, template, llama):
    assert certify(template, llama) is None


@pytest.mark.parametrize(
    ("ops", "dtype", "named"),
    [
        (WrongMatrix, "bfloat16", "layer 1, `linear` with model.layers.1.mlp.down_proj.weight"),
        pytest.param(WrongRope, "float32", "layer 0, `rope`", marks=slow),
        pytest.param(Overflow, "float32", "layer 0, `gated_activation`", marks=slow),
        pytest.param(
            WrappedIds,
            "bfloat16",
            "outside the layers, `embedding` with model.embed_tokens.weight",
            marks=slow,
        ),
    ],
)
def test_a_wrong_op_is_named_with_its_layer(certify, template, llama, ops, dtype, named):
    finding = certify(declaring(with_ops(template, ops), dtypes=(dtype,)), llama)
    assert finding.check == "model.logprobs"
    assert f"first to diverge: {named}\n" in finding.found
    assert finding.file == __file__


@slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_fault_past_eight_sequences_is_traced_to_attention(certify, template, tmp_path, family):
    backend = importlib.import_module("engine_acme._attention").AcmeAttention
    plan, allocate = backend.plan, backend.allocate

    def zeroed(self, layer, num_blocks):
        """The fault reads unwritten blocks, and a trace needs the same result in every replay."""
        cache = allocate(self, layer, num_blocks)
        return cache._make(part.zero_() for part in cache)

    def modulo_8(self, batch, bucket):
        meta = plan(self, batch, bucket)
        tables = meta.block_tables
        return meta._replace(block_tables=tables[torch.arange(len(tables)) % 8])

    backend.plan, backend.allocate = modulo_8, zeroed
    finding = certify(template, save_family(tmp_path / "model", family), real_weights=True)
    assert "first to diverge: layer 0, `attend`\n" in finding.found
    assert re.search("sequence (9|10) of 10", finding.found)
    assert finding.file.endswith("engine_acme/_attention.py")


def test_a_crash_on_the_stored_dtype_names_the_op_and_the_weight(certify, template, llama):
    finding = certify(with_ops(template, ThroughNumpy), llama)
    assert finding.check == "model.runs" and "BFloat16" in finding.found
    assert "`matrix` with model.embed_tokens.weight" in finding.found


@slow
def test_a_fault_in_a_later_dtype_is_found(certify, template, llama):
    class OnlyIn16Bits(WrongRope):
        def rope(self, q, k, cos, sin):
            return super().rope(q, k, cos, sin if q.dtype == torch.bfloat16 else -sin)

    finding = certify(with_ops(template, OnlyIn16Bits), llama)
    assert finding.check == "model.dtypes" and "layer 0, `rope`" in finding.found


@slow
def test_a_wrong_greedy_token_is_quoted(certify, template, tmp_path, monkeypatch):
    sample = sdk.TorchWorker.sample

    def second_best(self, sampling):
        future = sample(self, sampling)
        future.result().token_ids[:] = future.result().top_ids[:, 1]
        return future

    monkeypatch.setattr(sdk.TorchWorker, "sample", second_best)
    finding = certify(template, save_tiny_model(tmp_path / "model"), real_weights=True)
    assert finding.check == "model.greedy" and " after '<s>" in finding.expected


@slow
def test_a_mismatch_stays_a_finding_where_it_cannot_be_traced(certify, template, llama):
    loads = []

    class OneVocabulary(WrongRope):
        def __init__(self, device):
            loads.append(device.config.model.vocab_size)
            assert loads[-1] == 1000, "only this vocabulary"
            super().__init__(device)

    found = certify(with_ops(template, OneVocabulary), llama).found
    assert found.startswith("they differ by") and "only this vocabulary" in found
    assert len(loads) == 7


def test_a_refused_model_is_a_finding(certify, template, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_local_experts": 4}
    AutoConfig.for_model("gpt_oss", **sizes).save_pretrained(tmp_path / "model")
    finding = certify(template, tmp_path / "model")
    assert finding.check == "model.runs" and "needs attention_sinks" in finding.found


@slow
@pytest.mark.parametrize("family", ["deepseek_v3", "olmo2"])
def test_a_model_on_the_torch_rung_is_traced(certify, template, tmp_path, family):
    backend = importlib.import_module("engine_acme._attention").AcmeAttention
    attend = backend.attend
    backend.attend = lambda self, *given: attend(self, *given).roll(1, -1)
    model = (save_tiny_model if family == "olmo2" else save_family)(tmp_path / "model", family)
    assert "first to diverge: layer 0, `attend`\n" in certify(template, model).found


@slow
@pytest.mark.parametrize(
    ("platform", "family"),
    [pytest.param("native", "qwen3_next", marks=needs_native), ("openvino", "gpt_oss")],
)
def test_plugins_that_build_graphs_pass(certify, tmp_path, platform, family):
    model = save_family(tmp_path / "model", family)
    assert certify(find_platform(platform, False, {}), model, real_weights=True) is None


@slow
@needs_native
def test_a_fault_in_a_recorded_graph_is_traced(certify, llama, monkeypatch):
    from engine_native._attention import PagedAttention
    from engine_native._ops import RecordingOps

    attend = PagedAttention.attend_with_sinks

    def wrong_in_layer_1(self, layer, q, k, v, sinks, cache, meta):
        q = RecordingOps().scale(q, 2) if cache == 1 else q
        return attend(self, layer, q, k, v, sinks, cache, meta)

    monkeypatch.setattr(PagedAttention, "attend_with_sinks", wrong_in_layer_1)
    found = certify(find_platform("native", False, {}), llama).found
    assert "first to diverge: layer 1, `attend`\n" in found


@slow
def test_heads_that_cannot_be_read_are_named_as_suspects(certify, llama, monkeypatch):
    from engine_openvino._ops import GraphOps

    monkeypatch.setattr(GraphOps, "rope", lambda self, q, k, cos, sin: (q, k))
    under_test = declaring(find_platform("openvino", False, {}), features=frozenset())
    found = certify(under_test, llama).found
    assert "first to diverge: layer 0, `attend`\n" in found
    assert "cannot be read: layer 0, `split_heads`; layer 0, `rope`" in found


@pytest.mark.parametrize(
    ("kind", "kept"),
    [
        ("llama", "only layers 0, 1 of 32"),
        ("gpt2", "only layers 0, 1 of 12"),
        ("deepseek_v3", "only layers 0, 3 of 61"),
        ("gemma3_text", "only layers 0, 5 of 26"),
        ("qwen3_next", "only layers 0, 3 of 48"),
        pytest.param("olmo", "only layers 0, 1, 2, 3 of 32", marks=slow),
    ],
)
def test_one_layer_of_each_kind_is_kept(tmp_path, kind, kept):
    AutoConfig.for_model(kind).save_pretrained(tmp_path / "model")
    assert kept in prepare(str(tmp_path / "model"), False, tmp_path).summary


def test_a_model_that_cannot_be_read_is_a_usage_error(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    weights = tmp_path / "model/model.safetensors"
    with pytest.raises(UsageError, match=r"has no config\.json"):
        prepare(str(tmp_path), False, tmp_path)
    with pytest.raises(UsageError, match="no such folder"):
        prepare(str(tmp_path / "absent"), False, tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UsageError, match="truncated or damaged"):
        prepare(model, True, tmp_path)
    weights.unlink()
    with pytest.raises(UsageError, match="or drop --real-weights"):
        prepare(model, True, tmp_path)


def test_a_model_that_pools_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="gives embeddings or scores"):
        prepare(str(save_embedder(tmp_path / "model")), False, tmp_path)


def test_flags_that_would_be_ignored_are_usage_errors(capsys):
    for args, advice in [
        (["--real-weights"], "Add --model NAME."),
        (["--only=model"], "Add --model NAME."),
        (["--model=x", "--tier=static"], "Add --tier device."),
        (["--model=x", "--only=sampling"], "Add --only model."),
    ]:
        assert main(["check", "cpu", *args]) == 2
        assert advice in capsys.readouterr().err


@slow
def test_the_command_reports_a_model_as_json_and_junit(llama, tmp_path, capsys):
    write_plugin("acme", tmp_path / "plugin")
    junit = tmp_path / "report.xml"
    flags = ["--only=model", "--json", f"--junit={junit}"]
    assert main(["check", str(tmp_path / "plugin"), f"--model={llama}", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    simulated, device = report["tiers"]
    passed = [check["id"] for check in simulated["checks"] if check["status"] == "passed"]
    assert passed == [f"simulated.{id}" for id in MODEL_CHECKS]
    assert device["status"] == "not run"
    assert "random bfloat16 weights, only layers 0, 1 of 3" in report["model"]["notes"][0]
    assert "bfloat16: logprobs differ by" in ElementTree.parse(junit).find("*/system-out").text
