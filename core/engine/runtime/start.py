"""The way into the runtime. Importing it does not load torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from engine._errors import PlatformError
from engine._settings import Settings
from engine.platforms.host import this_host
from engine.platforms.imports import described_import_error, torch_remedy
from engine.platforms.selection import select_platform
from engine.runtime.logs import log_to_stderr

if TYPE_CHECKING:
    from engine.runtime.engine import Engine


def start_engine(settings: Settings) -> "Engine":
    log_to_stderr()
    host = this_host()
    selection = select_platform(host, settings.platform, settings.simulate)
    # Only now: a vendor's half-installed SDK can break `import torch`, and the probe says why.
    try:
        import_module("torch")
    except Exception as error:
        reason = described_import_error("torch", error)
        raise PlatformError(f"{reason}.\n  Fix: {torch_remedy(host, reason)}") from error
    from engine.runtime.engine import Engine

    return Engine(settings, selection)
