"""The one decoder: files, series or arrays to small uint8 squares, with digests of their pixels."""

import hashlib
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from medlib.data.volumes import (
    DEFAULT_SLICES,
    MOST_PIXELS,
    Scan,
    Unreadable,
    between,
    own_range,
    read_nifti,
    refuse_too_large,
)
from medlib.spec import Preprocessing

# Raise this when any input would decode, or any dataset be generated, differently.
DECODER_VERSION = 1
THUMBNAIL_SIDE = 32
# A large JPEG is decoded at a half, a quarter or an eighth, down to this or twice the size wanted.
SMALLEST_DRAFT = 256
NIFTI_SUFFIXES, DICOM_SUFFIXES = (".nii", ".nii.gz"), (".dcm", ".dicom", ".ima")
BILINEAR = Image.Resampling.BILINEAR

# Pillow warns from half of our own limit on.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

Box = tuple[float, float, float, float]


class Shrunk(NamedTuple):
    """`image` is (side, side, 1 or 3), and `thumbnail` the whole picture in grey, to find twins by.

    A slice has a `view`, and a number for its `volume`. `patient` and `study` are hashes of
    DICOM's IDs, and `file` names a lone DICOM image.
    """

    image: np.ndarray
    digest: bytes
    thumbnail: np.ndarray | None = None
    view: str = ""
    volume: int = 0
    patient: int = 0
    study: int = 0
    file: str = ""


def decode(path: str, preprocessing: Preprocessing, box: Box | None = None) -> list[Shrunk]:
    """An image, or the slices of a volume or of a folder's series. Raises only `Unreadable`."""
    # A box is in the file's own pixels, so its image is decoded in full.
    least = 0 if box else max(SMALLEST_DRAFT, 2 * preprocessing.image_size)
    try:
        scans = _scans(path, preprocessing.window, least)
        return [image for scan in scans for image in _shrink_scan(scan, preprocessing, box)]
    except Unreadable:
        raise
    except FileNotFoundError:
        raise Unreadable("not found") from None
    except Image.UnidentifiedImageError:
        raise Unreadable("not an image") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"it has over {MOST_PIXELS:,} pixels") from None
    except Exception as error:
        # The libraries raise all sorts, and their messages may quote a header.
        raise Unreadable(f"it is damaged: {type(error).__name__}") from None


def read_image(path: str | Path) -> np.ndarray:
    """An ordinary picture in full: uint8 (height, width) or (height, width, 3)."""
    scan = _read_picture(str(path), 0)
    return scan.display(scan.values[0])


def shrink(pixels: np.ndarray, preprocessing: Preprocessing, thumbnail: bool = False) -> Shrunk:
    """The digest is of the pixels as given, whatever file held them."""
    if pixels.ndim == 3 and _is_grey(pixels):
        pixels = pixels[:, :, 0]
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()[:16]
    size = (preprocessing.image_size,) * 2
    if pixels.shape[:2] == size and not thumbnail:
        return Shrunk(pixels.reshape(*size, -1), digest)
    picture = Image.fromarray(pixels)
    square = np.asarray(RESIZERS[preprocessing.fit](picture, size, BILINEAR)).reshape(*size, -1)
    if not thumbnail:
        return Shrunk(square, digest)
    return Shrunk(
        square, digest, np.asarray(picture.convert("L").resize((THUMBNAIL_SIDE,) * 2, BILINEAR))
    )


def is_image(path: str) -> bool:
    """By its name, or, since scanners often write no suffix, by DICOM's signature."""
    name = path.lower()
    if name.endswith((*_picture_suffixes(), *NIFTI_SUFFIXES)):
        return True
    return not name.endswith("dicomdir") and is_dicom(path)


def is_dicom(path: str) -> bool:
    if path.lower().endswith(DICOM_SUFFIXES):
        return True
    if os.path.splitext(path)[1][1:].isalpha():  # noqa: PTH122
        return False
    with open(path, "rb") as file:  # noqa: PTH123
        return file.read(132)[128:] == b"DICM"


def files_under(folder: str | Path) -> list[str]:
    """In order of name, without hidden files. Links are followed, but not round in a circle."""
    paths, seen = [], set()
    for place, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_shown, folders))
        paths += [f"{place}{os.sep}{name}" for name in sorted(filter(is_shown, files))]
    return paths


def is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _scans(path: str, window: str | None, least: int) -> list[Scan]:
    if path.lower().endswith(NIFTI_SUFFIXES):
        return [read_nifti(path, window)]
    if (is_folder := os.path.isdir(path)) or is_dicom(path):  # noqa: PTH112
        from medlib.data.dicom import read_dicom

        return read_dicom(
            list(filter(is_dicom, files_under(path))) if is_folder else [path], window
        )
    return [_read_picture(path, least)]


def _read_picture(path: str, least: int) -> Scan:
    """Upright, and on black where transparent."""
    with Image.open(path) as file:
        # A camera's JPEG may carry a preview as a second frame.
        count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
        refuse_too_large(*file.size, count)
        cut_to_bytes = file.mode.startswith("RGB") and ";16" in str(file.tile)
        if least:
            file.draft(None, (least, least))
        frames = [
            _frame(frame)
            for frame, _ in zip(ImageSequence.Iterator(file), range(count), strict=False)
        ]
    if len({frame.shape[:2] for frame in frames}) > 1:
        raise Unreadable("its frames differ in size; save the one that you mean")
    values = frames[0][None] if count == 1 else np.stack(frames)
    if cut_to_bytes and values.max() < 64:
        raise Unreadable("it is 16-bit colour, too dark for its top 8 bits; save it with 8")
    # Deep images rarely fill their type's range, and Pillow would clip them at 255.
    return Scan(values, np.asarray if values.dtype == np.uint8 else between(*own_range(values)))


def _frame(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image, np.float32)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _shrink_scan(scan: Scan, preprocessing: Preprocessing, box: Box | None) -> list[Shrunk]:
    slices = list(
        scan.slices(preprocessing.views or ["axial"], preprocessing.slices or DEFAULT_SLICES)
    )
    images = [
        shrink(
            np.asarray(Image.fromarray(pixels).crop(box)) if box else pixels, preprocessing, True
        )
        for _, pixels in slices
    ]
    volume = _number(b"".join(image.digest for image in images)) if slices[0][0] else 0
    patient, study = (_number(name.encode()) if name else 0 for name in (scan.patient, scan.study))
    return [
        image._replace(view=view, volume=volume, patient=patient, study=study, file=scan.file)
        for image, (view, _) in zip(images, slices, strict=True)
    ]


def _number(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _pad(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    """Pillow's own `pad` fails on a strip so thin that it rounds to nothing."""
    width, height = (max(1, round(side * size[0] / max(image.size))) for side in image.size)
    square = Image.new(image.mode, size)
    corner = (size[0] - width) // 2, (size[1] - height) // 2
    square.paste(image.resize((width, height), method), corner)
    return square


RESIZERS: dict[str, Callable] = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": _pad}


def _is_grey(pixels: np.ndarray) -> bool:
    # One pixel settles it for most colour images.
    red, green, blue = pixels[len(pixels) // 2, pixels.shape[1] // 2].tolist()
    return red == green == blue and all(
        np.array_equal(pixels[..., 0], pixels[..., k]) for k in (1, 2)
    )


@cache
def _picture_suffixes() -> tuple[str, ...]:
    formats = "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP", "AVIF"
    return tuple(
        suffix for suffix, kind in Image.registered_extensions().items() if kind in formats
    )
