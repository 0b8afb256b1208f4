"""Every check of the running tiers. Each module declares its own, beside their code."""

from engine_conformance._running._checks import (
    _compile_cache,
    _features,
    _generation,
    _lora,
    _memory,
    _multimodal,
    _ops,
    _paging,
    _pairs,
    _patches,
    _pooling,
    _sampling,
    _settings,
    _sizes,
    _values,
    _vocabulary,
    _worker,
)

# In the order in which they run: a check comes after those that it relies on (see `_causes`).
_MODULES = (
    _worker,
    _ops,
    _paging,
    _features,
    _pooling,
    _multimodal,
    _lora,
    _sampling,
    _settings,
    _values,
    _vocabulary,
    _sizes,
    _pairs,
    _memory,
    _compile_cache,
    _patches,
    _generation,
)
CHECKS = {check.id: check for module in _MODULES for check in module.checks}
