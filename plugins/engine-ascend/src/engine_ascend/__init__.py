"""The `ascend` platform: Huawei's Atlas A2 and A3, through torch-npu."""

from engine.contract import PlatformInterface, hookimpl
from engine_ascend._platform import AscendPlatform

__all__ = ["engine_platform"]


@hookimpl
def engine_platform() -> PlatformInterface:
    return AscendPlatform()
