"""Where the engine's log goes."""

import logging

_FORMAT = "%(levelname)s %(asctime)s %(message)s"


def log_to_stderr() -> None:
    """Unless the program has set up logging of its own."""
    logger = logging.getLogger("engine")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(_FORMAT, "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
