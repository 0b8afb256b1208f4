"""Where the engine's log goes."""

import logging
import os

from engine._errors import ConfigError

_FORMAT = logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


def log_to_stderr(*libraries: str) -> None:
    """Unless the program has set up logging of its own. `libraries` keep their own levels."""
    logger = logging.getLogger("engine")
    if not logger.hasHandlers():
        logger.setLevel(logger.level or _level())
        handler = logging.StreamHandler()
        handler.setFormatter(_FORMAT)
        for name in ("engine", *libraries):
            logging.getLogger(name).addHandler(handler)


def _level() -> str:
    """`--log-level` sets the variable, so that workers inherit it."""
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise ConfigError(
            f"VLLM_LOGGING_LEVEL is {level!r}. Set it to DEBUG, INFO, WARNING, ERROR or CRITICAL."
        )
    return level
