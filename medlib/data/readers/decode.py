"""The one decoder: files, series or arrays to small uint8 squares, with digests of their pixels."""

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from medlib.data.ids import hash_of_id, short_hash
from medlib.data.readers.kinds import (
    ITK_SUFFIXES,
    NIFTI_SUFFIXES,
    is_dicom,
    is_picture,
    starts_as_dicom,
)
from medlib.data.readers.volumes import (
    DEFAULT_SLICES,
    MOST_PIXELS,
    Scan,
    Unreadable,
    between,
    own_range,
    read_itk,
    read_nifti,
    refuse_too_large,
)
from medlib.ledger import ABOUT, LEDGER, PLAN, own_files
from medlib.recipe import Preprocessing

THUMBNAIL_SIDE = 32
# A large JPEG is decoded at a half, a quarter or an eighth, down to this or twice the size wanted.
SMALLEST_DRAFT = 256
HEAT_MAP = ".heat.png"
NOT_IN_A_SERIES = "a copy, or a localiser or lone image beside a series of its study"
NOT_DICOM = "not DICOM, but in a folder of DICOM files"
WHITE_IS_ZERO = 0
BILINEAR = Image.Resampling.BILINEAR

# Pillow warns from half of our own limit on.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

Box = tuple[float, float, float, float]


class Shrunk(NamedTuple):
    """`image` is (side, side, 1 or 3), and `thumbnail` the whole picture in grey, to find twins by.

    A slice has a `view`, and a number for its `volume`. `patient` and `study` are hashes of
    DICOM's IDs.
    """

    image: np.ndarray
    digest: bytes
    thumbnail: np.ndarray | None = None
    view: str = ""
    volume: int = 0
    patient: int = 0
    study: int = 0


class Contents(NamedTuple):
    """Of a file or a DICOM folder: each image or volume by its path, and why files are in none."""

    scans: dict[str, list[Shrunk]]
    skipped: dict[str, str]


def decode(path: str, preprocessing: Preprocessing, box: Box | None = None) -> Contents:
    """Raises only `Unreadable`."""
    try:
        if os.path.isdir(path):  # noqa: PTH112
            return _decode_folder(path, preprocessing)
        return Contents({path: _decode_file(path, preprocessing, box)}, {})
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
    scan, _ = _read_picture(str(path), 0)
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


def files_under(folder: str | Path) -> list[str]:
    """In order of name, without hidden files or medlib's own results.

    Links are followed, but not round in a circle.
    """
    paths: list[str] = []
    seen, results = set(), set()
    for place, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        if LEDGER in files or ABOUT in files or PLAN in files:
            results |= set(map(os.path.normpath, own_files(Path(place))))
        folders[:] = sorted(filter(is_shown, folders))
        paths += [f"{place}{os.sep}{name}" for name in sorted(filter(is_shown, files))]
    return [path for path in paths if os.path.normpath(path) not in results] if results else paths


def is_shown(name: str) -> bool:
    return not (name.startswith((".", "__MACOSX")) or name.endswith(HEAT_MAP))


def _holds_dicom(path: str) -> bool:
    return starts_as_dicom(path) or (is_dicom(path) and not is_picture(path))


def _decode_file(path: str, preprocessing: Preprocessing, box: Box | None) -> list[Shrunk]:
    if path.lower().endswith(NIFTI_SUFFIXES):
        return _shrink_scan(read_nifti(path, preprocessing.window), preprocessing, box)
    if path.lower().endswith(ITK_SUFFIXES):
        os.stat(path)  # ITK would call a missing file damaged  # noqa: PTH116
        return _shrink_scan(read_itk(path, preprocessing.window), preprocessing, box)
    # A box is in the file's own pixels, so its image is decoded in full.
    least = 0 if box else max(SMALLEST_DRAFT, 2 * preprocessing.image_size)
    try:
        # A file that is named as a picture is opened once, which counts where files are small.
        picture = None if is_dicom(path) and _holds_dicom(path) else _read_picture(path, least)
    except Image.UnidentifiedImageError:
        if not starts_as_dicom(path):
            raise
        picture = None
    if not picture:
        from medlib.data.readers.dicom import read_file  # pydicom is slow to import

        return _shrink_scan(read_file(path, preprocessing.window), preprocessing, box)
    scan, is_large_jpeg = picture
    images = _shrink_scan(scan, preprocessing, box)
    if is_large_jpeg and not box:
        # A draft's pixels depend on the size wanted, and an image's split must not.
        return [images[0]._replace(digest=hashlib.sha256(Path(path).read_bytes()).digest()[:16])]
    return images


def _decode_folder(folder: str, preprocessing: Preprocessing) -> Contents:
    """A scan is named for the nearest folder that holds it alone, or else for its first file."""
    from medlib.data.readers.dicom import read_files

    files = {path: _holds_dicom(path) for path in files_under(folder)}
    skipped = {path: NOT_DICOM for path in files if not files[path]}
    read = read_files([path for path in files if files[path]], preprocessing.window, skipped)
    found = {scan.files: _shrink_scan(scan, preprocessing, None) for scan in read}
    found = dict(sorted(found.items()))
    places = {own: folder if len(found) == 1 else os.path.commonpath(own) for own in found}
    crowds = Counter(str(above) for own in found for above in Path(own[0]).parents)
    scans = {
        places[own] if len(own) > 1 and crowds[str(Path(places[own]))] == 1 else own[0]: images
        for own, images in found.items()
    }
    left = files.keys() - {path for own in found for path in own}
    return Contents(scans, {path: skipped.get(path, NOT_IN_A_SERIES) for path in sorted(left)})


def _read_picture(path: str, least: int) -> tuple[Scan, bool]:
    """Upright, and on black where transparent; and whether some `least` would have drafted it."""
    with Image.open(path) as file:
        # A camera's JPEG may carry a preview as a second frame.
        count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
        refuse_too_large(*file.size, count)
        cut_to_bytes = file.mode.startswith("RGB") and ";16" in str(file.tile)
        is_large_jpeg = file.format in ("JPEG", "MPO") and min(file.size) >= 2 * SMALLEST_DRAFT
        # Pillow turns only bytes the right way up.
        is_negative = getattr(file, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO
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
    display = np.asarray if values.dtype == np.uint8 else between(*own_range(values), is_negative)
    return Scan(values, display), is_large_jpeg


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
    volume = short_hash(scan.sample()) if slices[0][0] else 0
    patient, study = hash_of_id(scan.patient), short_hash(scan.study.encode()) if scan.study else 0
    return [
        image._replace(view=view, volume=volume, patient=patient, study=study)
        for image, (view, _) in zip(images, slices, strict=True)
    ]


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
