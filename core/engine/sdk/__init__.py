"""What a plugin may reuse. Each name is imported on first use, so a probe does not load torch.

The names are listed in `__init__.pyi`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
