"""An LLM inference engine whose hardware plugins do not break."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that a plugin that imports
# `engine.contract` loads nothing else of core.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
