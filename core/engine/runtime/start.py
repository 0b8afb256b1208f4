"""The way into the runtime. Importing it does not load torch."""

from typing import TYPE_CHECKING

from engine._settings import Settings
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.logs import log_to_stderr

if TYPE_CHECKING:
    from engine.runtime.engine import Engine


def start_engine(settings: Settings) -> "Engine":
    log_to_stderr()
    selection = select_platform(this_host(), settings.platform, settings.simulate)
    # Only now: a vendor's half-installed SDK can break `import torch`, and the probe says why.
    from engine.runtime.engine import Engine

    return Engine(settings, selection)
