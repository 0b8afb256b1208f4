"""Decodes an image file to upright RGB pixels. Importing this needs Pillow."""

import io

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from engine._errors import RequestError

# Pillow knows some forty formats. The rare ones are little tested, and EPS runs another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")


def decode(content: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)  # It reads only the header.
        return _upright_rgb(image, max_pixels)
    except RequestError:
        raise
    except UnidentifiedImageError:
        what = "is HEIC" if content[4:11] in (b"ftyphei", b"ftypmif") else "has no known format"
        raise RequestError(f"An image {what}. Send one of: {', '.join(_FORMATS)}.") from None
    except Exception as error:  # A damaged file surfaces as any type of error.
        raise RequestError(f"An image is damaged ({error}). Save it again.") from error


def as_file(given: object, max_pixels: int) -> bytes:
    """A program's own image or array, whose pixels it may change later."""
    if not isinstance(given, Image.Image | np.ndarray):
        raise RequestError(
            f"An image is a {type(given).__name__}. Give a PIL image, an array of height x width "
            "x 3 bytes, a file's bytes or a URL."
        )
    try:
        image = Image.fromarray(given) if isinstance(given, np.ndarray) else given
        _upright_rgb(image, max_pixels).save(file := io.BytesIO(), "BMP")
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(f"An image cannot be read ({error}). Give one in RGB.") from error
    return file.getvalue()


def _upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    if not 0 < image.width * image.height <= max_pixels:
        raise RequestError(
            f"An image has {image.width}x{image.height} pixels, and must have from 1 to "
            f"{max_pixels:,}. Resize it, or raise --max-image-pixels."
        )
    if image.mode == "F":
        raise RequestError("An image has floating-point pixels. Convert it to bytes.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        cmyk, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, cmyk, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
