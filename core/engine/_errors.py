"""The kinds of failure that a caller can tell apart."""

from engine.contract import EngineError


class PlatformError(EngineError):
    """No platform can be used, or not the one that was named."""


class ModelError(EngineError):
    """The model cannot be found, read or run."""


class ConfigError(EngineError, ValueError):
    """A setting of the engine is wrong."""


class RequestError(EngineError, ValueError):
    """A prompt or its sampling parameters are wrong. The engine keeps running."""


class EngineDeadError(EngineError):
    """The engine was closed, or its worker failed. It takes no more requests."""
