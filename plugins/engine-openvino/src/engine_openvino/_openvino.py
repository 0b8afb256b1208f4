"""The one place that imports OpenVINO, which it does without sending telemetry.

`import openvino` imports its model converter, which writes a client id under the home folder and
reports the import from a thread. It does neither if `CI` is `true` at that moment. Nothing else
that this plugin calls has telemetry.
"""

import os
from typing import Any, TypeAlias

from engine.contract import EngineError

_users_value = os.environ.get("CI")
os.environ["CI"] = "true"
try:
    import openvino as ov
    from openvino import opset13 as opset
    from openvino.opset15 import search_sorted
    from openvino.opset17 import grouped_matmul
finally:
    if _users_value is None:
        del os.environ["CI"]
    else:
        os.environ["CI"] = _users_value

__all__ = ["Node", "grouped_matmul", "incompatible_operator", "opset", "ov", "search_sorted"]

Node: TypeAlias = Any
"""A value in a graph: an `ov.Node` with one output, or an `ov.Output`."""


def incompatible_operator(name: str) -> EngineError:
    return EngineError(
        f"OpenVINO {ov.get_version()} has an incompatible {name} operator. "
        "Run: pip install 'openvino==2026.5.*'"
    )
