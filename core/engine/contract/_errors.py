"""The errors that a plugin raises to speak to the user."""


class EngineError(Exception):
    """A failure whose message names the cause and the fix. It is shown without a traceback."""


class Unsupported(EngineError):
    """The platform cannot run this model or setting. Name it, and say what to use instead."""
