"""The one place that imports OpenVINO, which it does without sending telemetry.

`import openvino` imports its model converter, which writes a client id under the home folder and
reports the import from a thread. It does neither if `CI` is `true` at that moment. Nothing else
that this plugin calls has telemetry.
"""

import os
from typing import Any, TypeAlias

_users_value = os.environ.get("CI")
os.environ["CI"] = "true"
try:
    import openvino as ov
    from openvino import opset13 as opset
finally:
    if _users_value is None:
        del os.environ["CI"]
    else:
        os.environ["CI"] = _users_value

__all__ = ["Node", "opset", "ov"]

Node: TypeAlias = Any
"""A value in a graph: an `ov.Node` with one output, or an `ov.Output`."""
