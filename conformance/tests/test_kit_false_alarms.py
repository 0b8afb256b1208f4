"""Sound code that looks like a fault passes the static tier, and the fault beside it does not."""

# ruff: noqa: E501  (a case reads best on one line)

import functools
import inspect
from contextlib import closing

import pytest

from engine import contract
from engine_conformance._check import check, check_wheel
from engine_conformance._patches import CoreWatch
from engine_conformance._static._requirements import low_floors
from engine_conformance._static._signatures import signature_fault
from engine_conformance._wheel import unpack


def passing_on(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


def adding_a_stream(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        return method(self, "stream", *args)

    return wrapper


def adding_a_keyword(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("stream", 0)
        return method(*args, **kwargs)

    return wrapper


def dropping_an_argument(method):
    @functools.wraps(method)
    def wrapper(self, x, weight):
        return method(self, x, weight, 1e-6)

    return wrapper


class Sound:
    """Each stands in for `rms_norm(x, weight, eps)`."""

    def rest(self, x, *rest): ...
    def only_args(*args): ...
    def args_and_kwargs(self, *args, **kwargs): ...
    def positional_only(self, a, b, c, /): ...
    def unused(self, x, _weight, _): ...
    def more(self, x, weight, eps, stream=None, *, fast=True, **options): ...
    @staticmethod
    def static(x, *rest): ...
    @classmethod
    def of_the_class(cls, x, weight, eps): ...
    @passing_on
    def decorated(self, x, *rest): ...
    @adding_a_stream
    def given_a_stream(self, stream, x, weight, eps): ...
    @adding_a_keyword
    def given_a_keyword(self, x, weight, eps, *, stream): ...

    alias = rest
    partial = functools.partialmethod(given_a_keyword, stream=0)


class Drifted:
    def reordered(self, weight, x, *rest): ...
    def renamed(self, hidden, *rest): ...
    def reordered_positional_only(self, x, eps, weight, /): ...
    def needs_a_keyword(self, x, *rest, stream): ...
    def keywords_only(self, x, **rest): ...
    def one_more(self, x, weight, eps, stream, *rest): ...
    @passing_on
    def decorated(self, x, weight): ...
    @dropping_an_argument
    def wrapper_drifted(self, x, weight, eps): ...


@pytest.mark.parametrize(
    ("cls", "name"), [(c, name) for c in (Sound, Drifted) for name in vars(c) if name[0] != "_"]
)
def test_a_method_fails_only_if_it_cannot_take_the_contracts_call(cls, name):
    fault = signature_fault(contract.Ops.rms_norm, inspect.getattr_static(cls, name))
    assert (fault is None) == (cls is Sound), fault


def test_inherited_methods_with_variable_arguments_pass(acme_wheel):
    methods = [op for op in vars(contract.Ops) if not op.startswith("_")]
    code = "class Base:\n" + "".join(f"    def {op}(self, *args): return 1\n" for op in methods)
    code += "class AcmeOps(Base):\n    def experts(self, x, *rest): return x"
    assert check(acme_wheel(("parts.py", None, code)), tiers=["static"]).passed


def refusing(condition):
    refusal = f"if {condition}: raise Unsupported('It has no kernel for that.')"
    imported = "__init__.py", "# top", "from engine.contract import Unsupported"
    return imported, ("__init__.py", "# capabilities", refusal)


def test_the_factories_get_shapes_that_the_platform_takes(acme_wheel):
    picky = (
        "model.layers[0].head_size != 64 or model.hidden_size % 64 or config.max_model_len % 2048"
    )
    relying = "parts.py", "self.config = config", "assert config.model.layers[0].head_size == 64"
    (tier,) = check(acme_wheel(*refusing(picky), relying), tiers=["static"]).tiers
    assert {each.status for each in tier.checks} == {"passed"}


def test_a_platform_that_takes_no_shape_fails(acme_wheel):
    (tier,) = check(acme_wheel(*refusing("True")), tiers=["static"]).tiers
    found = [(f.check, f.found) for each in tier.checks for f in each.findings]
    assert found == [("static.factory", "It has no kernel for that.")]


def dotted_names(wheel):
    (tier,) = check_wheel(wheel).tiers
    return [f.found for each in tier.checks for f in each.findings]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("parts.py", "load_total = make('acme:h2d_bytes_total')"),
        ("parts.py", "meter.create_counter('acme.requests.total')"),
        ("parts.py", "register_patch(key=f'{__name__}.post_step')"),
        ("parts.py", "with record_function_scope('acme.kernels.decode'): pass"),
        ("parts.py", "with tracer.start_span('acme.Attention'): pass"),
        ("parts.py", "def load(settings): return settings.read('acme.cache.size')"),
        ("parts.py", "NAMES = ['acme.steps', 'acme.tokens']"),
        ("parts.py", "emit(f'acme.steps.{kind}.seconds')"),
        ("parts.py", "FAST = _has_module('acme.vendored.gemm')"),
        ("parts.py", "lazy_load = extra.get('acme.cache.lazy_load', False)"),
        ("parts.py", "PLUGIN_GROUP = 'acme.device_plugins'"),
        ("store_pb2_grpc.py", "add_handlers('acme.v1.StoreService', handlers)"),
        ("settings.yaml", "metrics:\n  - acme.steps.total"),
    ],
)
def test_a_label_is_no_dotted_name(acme_wheel, file, text):
    assert dotted_names(acme_wheel((file, None, text))) == []


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("parts.py", "def pick(): return 'acme.gone.Backend'"),
        ("parts.py", "OPS = {'log': 'acme.gone.ops:log'}"),
        ("parts.py", "POLICIES = {'moe': 'acme.gone.MOE_POLICY'}"),
        ("parts.py", "metric_class = 'acme.gone.Latency'"),
        ("parts.py", "resolve_name('acme.gone.attend')"),
        ("parts.py", "config.worker_module = os.getenv('WORKER', 'acme.gone')"),
        ("parts.py", "def start(factory='acme.gone.make'): ..."),
        ("parts.py", "def backend_path(): return 'acme.gone.backend'"),
        ("parts.py", "register('Store', 'acme.gone.store', 'Store')"),
        ("parts.py", "TABLE = {'a': 'acme.kernels.paged', 'b': 'acme.gone.flash'}"),
        ("parts.py", "COMMAND = ['python', '-m', 'acme.gone']"),
        ("settings.yaml", "plugins:\n  - acme.gone.first"),
        ("entry_points.txt", "[console_scripts]\nacme = acme:gone"),
    ],
)
def test_a_reference_to_nothing_is_found(acme_wheel, file, text):
    assert dotted_names(acme_wheel((file, None, text))) == ["the wheel has no acme.gone"]


def test_a_requirement_may_fill_a_shared_namespace(acme_wheel):
    edits = (("/tools/commands/acme.py", None, "CLASS = 'tools.commands.base.Command'"),)
    assert dotted_names(acme_wheel(*edits)) == ["the wheel has no tools.commands.base"]
    assert dotted_names(acme_wheel(*edits, ("METADATA", None, "Requires-Dist: tools>=2"))) == []


@pytest.mark.parametrize(
    ("line", "admitted"),
    [
        ("Requires-Dist: torch>=2.1", "2.1"),
        ("Requires-Dist: Torch~=2.8", "2.8"),
        ("Provides-Extra: x\nRequires-Dist: torch>2.5,<3; extra == 'x'", "2.5"),
        ("Requires-Python: >=3.9", "3.9"),
        ("Requires-Dist: torch", None),
        ("Requires-Dist: torch<3", None),
        ("Requires-Dist: torch>=2.9.0rc1", None),
        ("Requires-Dist: torch==2.10.*", None),
        ("Requires-Dist: torch>=2.9\nProvides-Extra: x\nRequires-Dist: torch>=2; extra == 'x'", None),
        ("Requires-Python: >=3.11", None),
    ],
)  # fmt: skip
def test_a_floor_below_cores_is_a_finding(acme_wheel, tmp_path, line, admitted):
    wheel = unpack(acme_wheel(("METADATA", None, line)), tmp_path / "site")
    found = [f.found.partition(" admits ")[2].partition(",")[0] for f in low_floors(wheel)]
    assert found == ([admitted] if admitted else [])


def test_a_function_that_torch_compile_takes_back_is_no_patch(monkeypatch):
    monkeypatch.setattr(contract, "__compiled_fn_1", lambda: None, raising=False)
    with closing(CoreWatch(exclude=lambda name: False)) as watch:
        monkeypatch.undo()
        assert watch.changes() == []
        monkeypatch.delattr(contract.Host, "read")
        assert [change.name for change in watch.changes()] == ["engine.contract.Host.read"]
