"""The runtime's entry point. Importing it does not load torch."""

import sys
from typing import TYPE_CHECKING

from engine._errors import ConfigError, PlatformError
from engine._settings import Settings
from engine.contract import Unsupported
from engine.platforms.host import this_host
from engine.platforms.imports import import_error, torch_remedy
from engine.platforms.selection import select_platform
from engine.runtime.logs import log_to_stderr

if TYPE_CHECKING:
    from engine.runtime.engine import Engine


def start_engine(settings: Settings) -> "Engine":
    log_to_stderr()
    host = this_host()
    selection = select_platform(host, settings.platform, settings.simulate)
    from engine.runtime.engine import Engine

    try:
        return Engine(settings, host, selection)
    except (ConfigError, Unsupported):
        raise
    except Exception as error:
        # torch is imported only where it is needed, which may be in a plugin or another process.
        if "torch" not in sys.modules and (reason := import_error(host, "torch", {})):
            raise PlatformError(f"{reason}.\n  Fix: {torch_remedy(host, reason)}") from error
        raise
