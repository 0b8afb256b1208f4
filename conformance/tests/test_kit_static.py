"""Planted faults: each is caught in the static tier, by the check that names its cause."""

# ruff: noqa: E501  (a fault reads best on one line)

import pytest

from engine import contract
from engine_conformance._check import check

SETUPTOOLS = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[tool.setuptools]
packages.find = { where = ["src"], namespaces = false }
package-data.acme = ["*.toml", "*.json"]
"""


def findings(target, **keywords):
    report = check(target, tiers=["static"], **keywords)
    found = [finding for each in report.tiers[0].checks for finding in each.findings]
    assert report.passed == (not found)
    return found


def caught(found, check_id, text):
    matching = [f for f in found if f.check == f"static.{check_id}" and text in f.found]
    assert matching, found
    return matching[0]


def on_import(code):
    return "__init__.py", "# top", code


def in_probe(code):
    return "__init__.py", "# probe", code


def in_parts(code):
    return "parts.py", None, code


def in_load(code):
    """Only a device would run this line."""
    return "parts.py", "# load", code


def core_range(text):
    return "METADATA", "core>=1.0,<2", text


def test_f1_a_subpackage_without_init_is_not_in_the_wheel(acme_folder):
    found = findings(acme_folder(SETUPTOOLS, ("kernels/__init__.py", None, None)))
    cause = caught(found, "wheel-contents", "acme/kernels/paged.py is in the sources and not in")
    assert "__init__.py" in cause.fix
    symptom = caught(found, "import", "no module acme.kernels")
    assert (symptom.file, symptom.line) == ("acme/parts.py", 49)
    assert len(found) == 2


def test_f2_every_class_that_lacks_a_member_is_named_in_one_run(acme_wheel):
    found = findings(
        acme_wheel(
            ("__init__.py", "def create_compiler", "def compiler"),
            ("parts.py", "def sample", "def choose"),
            ("parts.py", "def close", "def shut"),
            ("parts.py", "def plan", "def prepare"),
        )
    )
    assert {(f.found, f.file, f.line) for f in found if f.check == "static.missing-member"} == {
        ("AcmePlatform lacks create_compiler", "acme/__init__.py", 7),
        ("AcmeWorker lacks close, sample", "acme/parts.py", 16),
        ("AcmeAttention lacks plan", "acme/parts.py", 38),
    }


def test_f3_a_class_named_by_a_string_is_not_in_the_wheel(acme_wheel):
    (finding,) = findings(acme_wheel(("compilation/", None, None)))
    assert (finding.check, finding.found) == (
        "static.dotted-name",
        "the wheel has no acme.compilation",
    )
    assert (finding.file, finding.line) == ("acme/parts.py", 56)


def test_f4_a_new_field_of_core_would_reach_the_plugins_dataclass(acme_wheel):
    meta = in_parts("import dataclasses\n@dataclasses.dataclass\nclass Meta:\n    token_ids: list")
    (finding,) = findings(acme_wheel(meta, ("parts.py", "batch.past_lens", "Meta(**vars(batch))")))
    assert finding.check == "static.signature"
    assert "every field of Batch is passed to Meta" in finding.found


ALL_BUT_ROPE = (
    "constant matrix embedding linear rms_norm add_rms_norm layer_norm split_heads activation"
)
# check: {fault: (text of the finding, edit, ...)}
# fmt: off
FAULTS = {
    "wheel-contents": {
        "tuning data left out": ("no acme/tuning.json", ("tuning.json", None, None)),
    },
    "import": {
        "inside a function": ("no module acme.kernels", ("kernels/", None, None)),
        "a name that is gone": ("no acme.kernels.paged.attend", ("kernels/paged.py", "attend", "f")),
        "by import_module": ("acme.gone", in_load("importlib.import_module('.gone', __package__)")),
        "a module that raises": ("ZeroDivisionError", ("rare.py", None, "1 / 0")),
        "a module that is not Python": ("SyntaxError", ("rare.py", None, "def (")),
    },
    "dotted-name": {
        "a renamed class": ("backend.Backend", ("compilation/backend.py", "Backend", "Other")),
        "an f-string": ("no acme.passes", in_load("name = f'acme.passes.{model}.Pass'")),
        "in a data file": ("no acme.fused", ("tuning.json", "{}", '{"op": "acme.fused:Op"}')),
    },
    "missing-member": {
        "a class that no factory makes": ("Rare lacks compile", in_parts("class Rare(Compiler): ...")),
        "a class inside a function": ("Late lacks compile", in_load("class Late(Compiler): ...")),
        "a catch-all": ("answers any name", ("parts.py", "    def close", "    def __getattr__(self, name): return None\n    def close")),
        "a stub": ("NotImplementedError", ("parts.py", "return acme_sdk.sample(sampling)", "raise NotImplementedError")),
        "an op of the protocol": ("rope", in_parts("class Ops:\n" + "".join(f"    def {op}(self, *a, **k): return 1\n" for op in ALL_BUT_ROPE.split()))),
        "ops that inherit empty bodies": ("rope", in_parts("class Ops(contract.Ops): ...")),
    },
    "signature": {
        "a parameter missing": ("plan takes (self, batch)", ("parts.py", "Batch, bucket)", "Batch)")),
        "a parameter added": ("'stream'", ("parts.py", "self, batch: Batch)", "self, batch: Batch, stream)")),
        "a parameter renamed": ("(self, source)", ("parts.py", "load(self, model)", "load(self, source)")),
        "parameters reordered": ("v stands where k", ("parts.py", "layer, q, k, v", "layer, q, v, k")),
        "a property for a method": ("is a property", ("parts.py", "    def fingerprint", "    @property\n    def fingerprint")),
        "a record built with a lost field": ("'total_bytes'", ("parts.py", "free_bytes=", "total_bytes=")),
        "a lost field read": ("Batch has no seq_lens", ("parts.py", "batch.past_lens", "batch.seq_lens")),
    },
    "return-value": {
        "a stub getter": ("fingerprint is ''", ("parts.py", 'f"acme {acme_sdk.__version__}"', '""')),
        "a result where None is due": ("where the contract has None", ("parts.py", "acme_sdk.run(batch.token_ids)", "return batch.token_ids")),
        "None where a result is due": ("load returns nothing", ("parts.py", "return CacheBudget", "CacheBudget")),
        "an unknown dtype": ("dtypes[0] is 'fp16'", ("__init__.py", '"float32"', '"fp16"')),
        "static shapes with no bucket": ("no buckets", ("__init__.py", "size=16", "size=16, static_shapes=True")),
        "a record that cannot travel": ("cannot be sent", ("__init__.py", "# capabilities", "class Own(Capabilities): ...\n        return Own(dtypes=('float32',), block_size=16)")),
        "a class for an instance": ("result of create_compiler", ("__init__.py", "AcmeCompiler()", "AcmeCompiler")),
        "an edited config": ("changes its Config", ("__init__.py", "# capabilities", "config.options['mode'] = 'x'")),
    },
    "factory": {
        "a constructor that drifted": ("missing 1 required", ("__init__.py", "AcmeWorker(config)", "AcmeWorker()")),
        "a constructor that needs the device": ("/dev/acme0", ("parts.py", "self.config = config", "open('/dev/acme0')")),
        "an option that cannot start": ("KeyError: 'exact'", ("__init__.py", "# capabilities", "{'fast': 1}[config.options['mode']]")),
        "close before load": ("tuning", ("parts.py", "self.tuning = None", "del self.tuning")),
    },
    "reach-into-core": {
        "inside a function": ("engine.runtime.loop", in_load("from engine.runtime import loop")),
        "a private module": ("engine.sdk._ops", in_load("from engine.sdk._ops import TorchOps")),
        "in a string": ("engine.moved.Runner", in_load("runner = 'engine.moved.Runner'")),
        "a name that the sdk lacks": ("engine.sdk has no Runner", in_load("sdk.Runner()")),
        "a private method": ("_beneath_root", in_parts("class H(contract.Host):\n    def _beneath_root(self, path): ...")),
    },
    "monkey-patch": {
        "only when a model loads": ("engine.contract.Batch.query_lens", in_load("Batch.query_lens = None")),
        "through a variable": ("engine.contract.Host.read", in_parts("for c in [contract.Host]:\n    c.read = print")),
        "a lazy export": ("engine.sdk.padded was", in_parts("for m in [sdk]:\n    m.padded = sdk.token_slots")),
        "a replaced module": ("engine.sdk", in_load("import sys; sys.modules['engine.sdk'] = acme_sdk")),
        "a file in core's package": ("into core's package", ("/engine/extra.txt", None, "")),
    },
    "version-skew": {
        "no range": ("not among", ("METADATA", "Requires-Dist: core>=1.0,<2\n", "")),
        "one release only": ("one build only", core_range("core==1.1.0")),
        "any major version": ("admits 2.0", core_range("core>=1.0")),
        "another core": ("requires core", core_range("core>=0.3,<0.4")),
        "two torch pins": ("torch==2.5.1", ("METADATA", None, "Requires-Dist: torch==2.5.1")),
        "a floor below core's": ("admits 2.1", ("METADATA", None, "Requires-Dist: torch>=2.1")),
        "a branch on a version's text": ("plain text", in_load("if acme_sdk.__version__ == '2.9.0': pass")),
        "a probe that fails on an rc": ("rc1", in_probe("[int(n) for v in [host.packages.get('pluggy', '1')] for n in v.split('.')]")),
    },
    "dependency": {
        "a vendor's library": ("provides acme_blas", in_load("import acme_blas")),
        "one that happens to be installed": ("provides yaml", in_parts("import yaml")),
        "a requirement that is absent": ("not installed", ("METADATA", None, "Requires-Dist: acme-rt")),
    },
    "side-effect": {
        "the SDK on import": ("loads acme_sdk", on_import("import acme_sdk")),
        "the SDK in the probe": ("the probe loads acme_sdk", in_probe("import acme_sdk")),
        "an SDK that is a requirement": ("loads pytest", on_import("import pytest"), ("METADATA", None, "Requires-Dist: pytest")),
        "a variable": ("ACME_VISIBLE", on_import("import os; os.environ['ACME_VISIBLE'] = '0'")),
        "logging": ("root logger", on_import("import logging; logging.basicConfig()")),
        "a seed": ("state of random", on_import("import random; random.seed(0)")),
        "a banner": ("prints 'Acme", on_import("print('Acme')")),
        "a program in the probe": ("starts a program", in_probe("import os; os.system('true')")),
        "a .pth file": ("acme.pth", ("/acme.pth", None, "import acme")),
    },
    "entry-point": {
        "another group": ("engine.plugins", ("entry_points.txt", ".v1", "")),
        "a swallowed error": ("no engine_platform hook", ("__init__.py", "    return AcmePlatform()", "    try: return AcmePlatform(1)\n    except TypeError: return None")),
        "an error on load": ("RuntimeError: no licence", on_import("raise RuntimeError('no licence')")),
        "a name that is taken": ("also claimed by core", ("entry_points.txt", "acme =", "cpu =")),
        "another distribution's module": ("names engine.cpu", ("entry_points.txt", "= acme", "= engine.cpu")),
    },
    "probe": {
        "it raises": ("IndexError", in_probe("host.glob('/dev/acme*')[0]")),
        "no remedy": ("gives no remedy", ("__init__.py", ', remedy="modprobe acme"', "")),
        "ready with no device": ("is READY", ("__init__.py", 'host.exists("/dev/acme0")', "True")),
        "past its Host": ("reads /proc/self/status", in_probe("open('/proc/self/status').close()")),
    },
    "crash": {
        "an exit that looks like success": ("status 0", on_import("import os; os._exit(0)")),
        "a signal": ("signal 9", in_probe("import os; os.kill(os.getpid(), 9)")),
    },
    "declarations": {
        "a waiver with no reason": ("static.import", ("conformance.toml", None, "[[waiver]]\nid = 'static.import'")),
        "a misspelt key": ("system_modules", ("conformance.toml", "system-", "system_")),
    },
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize(("check_id", "fault"), [(c, f) for c in FAULTS for f in FAULTS[c]])
def test_a_planted_fault_is_caught(check_id, fault, acme_wheel):
    text, *edits = FAULTS[check_id][fault]
    caught(findings(acme_wheel(*edits)), check_id, text)


def test_what_sound_code_does_is_no_finding(acme_wheel):
    habits = """
import logging
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    import acme_types
try:
    from acme._version import version
except ImportError:
    version = None
logger = logging.getLogger("acme.worker")
LABELS = "acme.worker", "acme:config"
NAMES = "acme.json", "acme.parts.AcmeWorker.load", "engine.plugins.v1", "acme.kernels:paged"

class Base(Compiler):
    def fingerprint(self, verbose=False): return "base"

class Wrapper(Base):
    def compile(self, *args, **kwargs):
        import acme_extra
        return acme_extra.compile(*args, **kwargs)
    def __getattr__(self, name): raise AttributeError(name)

def shadows(sdk, contract):
    sdk.anything = contract.anything
"""
    extra = "METADATA", None, "Provides-Extra: x\nRequires-Dist: acme-extra; extra == 'x'"
    imports = on_import("import acme.kernels, types")
    read_only = "__init__.py", "size=16", "size=16, environments=(types.MappingProxyType({}),)"
    report = check(acme_wheel(in_parts(habits), imports, extra, read_only), tiers=["static"])
    assert [each for each in report.tiers[0].checks if each.status != "passed"] == []


def test_kernels_named_after_the_ops_are_not_taken_for_them(acme_wheel):
    names = [op for op in ALL_BUT_ROPE.split() if op not in ("constant", "matrix")]
    kernels = "class Kernels:\n" + "".join(f"    def {op}(self, out): return 1\n" for op in names)
    assert not findings(acme_wheel(in_parts(kernels)))


def declaring(*names, core="core>=1.1,<2"):
    features = f"features=frozenset(map(Feature, {names!r}))"
    imported = on_import("from engine.contract import Feature")
    return imported, ("__init__.py", "size=16", f"size=16, {features}"), core_range(core)


def own_ops(*methods):
    """All the ops of 1.0, and these."""
    every = [f"{op}(self, *a, **k)" for op in vars(contract.Ops) if not op.startswith("_")]
    return in_parts(
        "class AcmeOps:\n" + "".join(f"    def {m}: return 1\n" for m in [*every, *methods])
    )


def test_using_a_lazy_export_is_no_patch(acme_wheel):
    assert findings(acme_wheel(in_parts("sdk.token_slots, sdk.Accelerator"))) == []


def test_a_feature_or_a_name_of_1_1_needs_that_release(acme_wheel):
    features = declaring("overlap", "rope_positions", core="core>=1.0,<2")
    guarded = "try:\n    from engine.contract import LoraSpec\nexcept ImportError:\n    pass"
    found = findings(acme_wheel(*features, in_parts("sdk.ArrayWorker"), in_parts(guarded)))
    assert caught(found, "version-skew", "core ignores").found.endswith("s Feature.ROPE_POSITIONS")
    caught(found, "version-skew", "core 1.0 has no engine.sdk.ArrayWorker")
    assert len(found) == 2


def test_a_declared_feature_needs_its_methods(acme_wheel):
    names = "primitives", "routed_experts", "latent_attention", "attention_sinks", "pooling", "lora"
    features = declaring(*names)
    found = findings(acme_wheel(*features, own_ops("softmax(self, x, axis)")))
    lacking = caught(found, "missing-member", "AcmeOps lacks").found
    assert all(name in lacking for name in ("top_k_mask", "dispatch", "head_linear", "add_lora"))
    caught(found, "missing-member", "AcmeWorker lacks load_lora, read_outputs")
    caught(found, "missing-member", "AcmeAttention lacks attend_with_sinks")
    caught(found, "signature", "softmax takes (self, x, axis)")
    assert len(found) == 4


def test_a_plugin_for_1_0_may_use_the_names_of_later_ops(acme_wheel):
    methods = "def softmax(self, x, axis): return x\n    def load_lora(self, path): return path"
    subclass = in_parts(f"class Fused(sdk.TorchOps):\n    {methods}")
    assert not findings(acme_wheel(own_ops("reshape(self, x, *shape)"), subclass))


def test_a_feature_that_is_useless_without_primitives_is_named(acme_wheel):
    found = findings(acme_wheel(*declaring("selective_scan", "causal_conv")))
    assert [f.found for f in found] == [
        "features has SELECTIVE_SCAN without PRIMITIVES, which it needs"
    ]


def test_a_crash_hides_no_other_finding(acme_wheel):
    crash = "a_first.py", None, "import os; os._exit(3)"
    found = findings(acme_wheel(crash, ("parts.py", "Batch, bucket)", "Batch)")))
    assert caught(found, "crash", "exited early with status 3").file == "acme/a_first.py"
    caught(found, "signature", "plan takes")


@pytest.mark.slow
def test_a_hang_is_a_finding(acme_wheel):
    found = findings(acme_wheel(in_probe("import time; time.sleep(600)")), timeout=10)
    caught(found, "crash", "still running after 10 s")


def test_a_plugin_for_another_core_is_not_imported(acme_wheel, tmp_path):
    mark = on_import(f"open({str(tmp_path / 'imported')!r}, 'w')")
    report = check(acme_wheel(mark, core_range("core>=0.3,<0.4")), tiers=["static"])
    statuses = {each.id: each.status for each in report.tiers[0].checks}
    assert (statuses["static.version-skew"], statuses["static.factory"]) == ("failed", "skipped")
    assert not (tmp_path / "imported").exists()
