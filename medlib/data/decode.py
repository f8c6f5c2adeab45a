"""The one decoder: files or arrays to small uint8 squares, each with a digest of its pixels."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from medlib.spec import Preprocessing

# Raise this when any input would decode, or any dataset be generated, differently.
DECODER_VERSION = 1


def _pad(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    """Pillow's own `pad` fails on a strip so thin that it rounds to nothing."""
    width, height = (max(1, round(side * size[0] / max(image.size))) for side in image.size)
    square = Image.new(image.mode, size)
    square.paste(
        image.resize((width, height), method), ((size[0] - width) // 2, (size[1] - height) // 2)
    )
    return square


RESIZERS: dict[str, Callable] = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": _pad}


def read_image(path: Path) -> np.ndarray:
    """uint8 (height, width) or (height, width, 3), upright and on black where transparent."""
    with Image.open(path) as file:
        # A camera's JPEG may carry a preview as a second frame.
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise ValueError("it has several frames; save each as an image of its own")
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        return _stretch_to_bytes(np.asarray(image, np.float32))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def shrink(pixels: np.ndarray, preprocessing: Preprocessing) -> tuple[np.ndarray, bytes]:
    """Returns (side, side, 1 or 3) and a digest of the full image, whatever file held it."""
    if pixels.ndim == 3 and _is_grey(pixels):
        pixels = pixels[:, :, 0]
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()[:16]
    size = (preprocessing.image_size,) * 2
    if pixels.shape[:2] != size:
        resize = RESIZERS[preprocessing.fit]
        pixels = np.asarray(resize(Image.fromarray(pixels), size, Image.Resampling.BILINEAR))
    return pixels.reshape(*size, -1), digest


def _is_grey(pixels: np.ndarray) -> bool:
    # One pixel settles it for most colour images.
    red, green, blue = pixels[len(pixels) // 2, pixels.shape[1] // 2].tolist()
    return red == green == blue and bool((pixels[:, :, 1:] == pixels[:, :, :1]).all())


def _stretch_to_bytes(values: np.ndarray) -> np.ndarray:
    """Deep images rarely fill their type's range, and Pillow would clip them at 255."""
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not numbers")
    values = values - values.min()
    return (values * (255 / (values.max() or 1))).round().astype(np.uint8)
