import itertools

import pytest

from engine.contract import Config, Host, LayerSpec, ModelSpec, WorkerConfig
from engine_openvino import OpenVinoPlatform
from engine_openvino._ops import GraphOps

LAYER = LayerSpec(heads=4, kv_heads=2, head_size=16, scale=0.25)


@pytest.fixture
def platform():
    return OpenVinoPlatform()


@pytest.fixture
def host(tmp_path):
    """This machine, or one with the given line of flags in /proc/cpuinfo."""

    def host(cpuinfo=None, **fields):
        if cpuinfo is not None:
            (proc := tmp_path / "root/proc").mkdir(parents=True, exist_ok=True)
            (proc / "cpuinfo").write_text(f"processor\t: 0\n{cpuinfo}\n")
            fields["root"] = proc.parent
        return Host(packages={"openvino": "2026.5.1", "torch": "2.13.0"}, **fields)

    return host


@pytest.fixture
def configure(platform, host, tmp_path):
    """Makes a worker's configuration the way that core does."""

    def configure(
        dtype="float32", layers=(LAYER, LAYER), device="CPU", states=(), cpuinfo=None, **settings
    ):
        model = ModelSpec(
            architecture="Tiny", vocab_size=96, hidden_size=64, layers=layers, states=states
        )
        settings |= {
            "dtype": dtype,
            "max_model_len": 512,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 512,
            "options": {"device": device},
        }
        probe = platform.probe(host(cpuinfo))
        capabilities = platform.capabilities(probe, model, Config(**settings))
        if cpuinfo is None and dtype not in capabilities.dtypes:
            pytest.skip(f"this CPU has no {dtype}")
        return WorkerConfig(
            **settings,
            model=model,
            probe=probe,
            capabilities=capabilities,
            max_logit_rows=8,
            cache_dir=tmp_path / "cache",
        )

    return configure


@pytest.fixture
def compiled(platform):
    """Compiles a function of the ops and of nodes for some inputs, each time in a new folder."""
    count = itertools.count()

    def compiled(config, function, *inputs):
        return platform.create_compiler(config).compile(
            lambda *nodes: function(GraphOps(config), *nodes),
            inputs,
            None,
            config.cache_dir / str(next(count)),
        )

    return compiled


@pytest.fixture
def kernels():
    """The kernels of a step that read weights, each with the type in which it holds them."""

    def kernels(step):
        found = []
        for node in step.compiled.get_runtime_model().get_ordered_ops():
            kind = node.get_rt_info()["layerType"].value
            if kind in ("FullyConnected", "GatherMatmul"):
                found.append((kind, node.input(1).get_element_type().get_type_name()))
            elif kind == "Gather" and node.get_output_element_type(0).is_real():
                table = node.input_value(0)
                if table.get_node().get_rt_info()["layerType"].value == "Const":
                    found.append((kind, table.get_element_type().get_type_name()))
        return found

    return kernels
