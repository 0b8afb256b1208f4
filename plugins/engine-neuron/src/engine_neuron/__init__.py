"""The `neuron` platform: AWS Inferentia2 and Trainium."""

from engine.contract import PlatformInterface, hookimpl
from engine_neuron._platform import NeuronPlatform

__all__ = ["engine_platform"]


@hookimpl
def engine_platform() -> PlatformInterface:
    return NeuronPlatform()
