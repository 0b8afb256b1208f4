"""What the GPU platforms share. Importing it loads neither torch nor Triton."""

from engine_triton._platform import TritonPlatform

__all__ = ["TritonPlatform"]
