"""What the GPU platforms share. Importing it loads neither torch nor Triton."""

from engine_triton._platform import TritonPlatform
from engine_triton._software import check_software

__all__ = ["TritonPlatform", "check_software"]
