"""In the child: names and features that are newer than the oldest core a plugin accepts."""

from engine import contract, sdk
from engine.contract import Feature
from engine_conformance._core import known_features
from engine_conformance._static._boundary import core_names
from engine_conformance._static._requirements import SKEW, core_range
from engine_conformance._static._session import Session

_FIX = 'Require "core>=1.1,<2", or do without it.'
_CONTRACT_1_0 = """
    Activation Adjustment Attend AttentionBackend Batch Bucket CacheBudget CachePlan Capabilities
    Compiler Config DType Device EngineError ExpertOps Feature Forward Host LayerSpec ModelSource
    ModelSpec Ops Option ParallelOps PlatformInterface Probe SCRATCH_BLOCK Sampling Status
    StepResult SupportsSimulation Unsupported Weight Worker WorkerConfig hookimpl
"""
_SDK_1_0 = """
    Accelerator EagerCompiler Graph GraphCompiler PciDevice ReferenceAttention Sampler TorchDevice
    TorchOps TorchWorker compile_cache_dir host_cache_bytes padded pci_devices scratch_batch
    token_slots torch_build
"""
NAMES_OF_1_0 = {
    *(f"engine.contract.{name}" for name in _CONTRACT_1_0.split()),
    *(f"engine.sdk.{name}" for name in _SDK_1_0.split()),
}


def check_features(session: Session, declared: frozenset[Feature]) -> None:
    """Core ignores such features, and so the running tiers skip their checks."""
    versions = core_range(session.wheel)
    if versions is not None and (ignored := declared - known_features(versions)):
        file = session.wheel.metadata_file
        session.report(
            SKEW,
            (file, session.wheel.line_of(file, "Requires-Dist: core")),
            expected=f"only features that every release in core{versions} has",
            found=f"core ignores {', '.join(f'Feature.{each.name}' for each in sorted(ignored))}",
            fix=_FIX,
        )


def check_names(session: Session) -> None:
    versions = core_range(session.wheel)
    if versions is None or not any(map(versions.contains, ("1.0", "1.0.999"))):
        return
    newer = {f"{module.__name__}.{name}" for module in (contract, sdk) for name in module.__all__}
    newer -= NAMES_OF_1_0
    for source in session.sources.values():
        for node, dotted in core_names(source):
            name = ".".join(dotted.split(".")[:3])
            if name in newer and not source.only_for_typing(node) and not source.may_fail(node):
                expected = f"only names that every release in core{versions} has"
                found = f"core 1.0 has no {name}"
                session.add(source.finding(node, SKEW, expected=expected, found=found, fix=_FIX))
