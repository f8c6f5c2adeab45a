"""DICOM files and series, as a viewer would show them. No header field leaves in a message."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut, pixel_array

from medlib.data.readers.volumes import (
    Display,
    Scan,
    Unreadable,
    between,
    own_range,
    refuse_too_large,
    window_range,
)

# pydicom's complaints quote the values that they are about.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").disabled = True

# Enhanced files keep each frame's attributes inside these sequences.
FRAME_SEQUENCES = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "WindowCenter": "FrameVOILUTSequence",
}


def read_dicom(paths: Sequence[str], window: str | None) -> Iterator[Scan]:
    """Each series among the files is a volume, and each other image is a scan of its own.

    Beside a volume of their own study, localisers and lone images are passed over.
    """
    studies: dict[tuple, dict] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        header = pydicom.dcmread(path, defer_size="4 KB", force=True)
        if "Rows" in header and "Columns" in header:
            direction = _geometry(header, 0, "ImageOrientationPatient")
            plane = None if direction is None else tuple(direction.round(2))
            placed = plane and _geometry(header, 0, "ImagePositionPatient") is not None
            kind = header.get("SeriesInstanceUID") if placed else path
            study = str(header.get("PatientID")), header.get("StudyInstanceUID")
            studies[study][kind, plane, header.Rows, header.Columns].append(header)
        elif len(paths) > 1 and "Image" in getattr(header.get("SOPClassUID"), "name", "Image"):
            raise Unreadable(f"a file of its series is damaged: {Path(path).name}")
    if not studies:
        raise Unreadable("it holds no image")
    for series in studies.values():
        groups = list(series.values())
        groups = [g for g in groups if "LOCALIZER" not in g[0].get("ImageType", "")] or groups
        volumes = [g for g in groups if len(g) > 1 or int(g[0].get("NumberOfFrames") or 1) > 1]
        yield from (_scan(headers, window) for headers in volumes or groups)


def _scan(headers: list[Any], window: str | None) -> Scan:
    first = headers[0]
    frames = [(h, index) for h in headers for index in range(int(h.get("NumberOfFrames") or 1))]
    refuse_too_large(first.Rows, first.Columns, len(frames))
    order, affine = _placement(frames) if len(frames) > 1 else (range(1), None)
    if affine is None and len(headers) > 1:
        raise Unreadable("its series has several images at one position; keep one time or echo")

    places, values = np.argsort(order), None
    for header in headers:
        for frame in _frames(header):
            if values is None:
                values = np.empty((len(frames), *frame.shape), frame.dtype)
            values[places[0]], places = frame, places[1:]
    assert values is not None
    display = _display(*frames[order[len(order) // 2]], values, window)
    return replace(
        Scan(values, display) if affine is None else Scan.placed(values, affine, display),
        patient=str(first.get("PatientID") or ""),
        study=str(first.get("StudyInstanceUID") or first.get("SeriesInstanceUID") or ""),
        files=tuple(header.filename for header in headers),
    )


def _frames(header: Any) -> list[np.ndarray]:
    """Colour as bytes; grey in the modality's units, such as Hounsfield's."""
    try:
        pixels = pixel_array(pydicom.dcmread(header.filename, force=True))
    except Exception:
        why = "its pixels are missing, damaged or in an unknown encoding"
        raise Unreadable(f"{why}: {Path(header.filename).name}") from None
    pixels = pixels if int(header.get("NumberOfFrames") or 1) > 1 else pixels[None]
    if header.get("PhotometricInterpretation") == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, header)[..., :3]
        return list(between(0, np.iinfo(pixels.dtype).max)(pixels))
    if pixels.ndim == 4:
        return list(between(0, 2**header.BitsStored - 1)(pixels))
    return [
        apply_modality_lut(frame, _holder(header, index, "RescaleSlope")).astype(np.float32)
        for index, frame in enumerate(pixels)
    ]


def _display(header: Any, frame: int, values: np.ndarray, window: str | None) -> Display:
    if values.ndim == 4:
        return np.asarray
    invert = header.get("PhotometricInterpretation") == "MONOCHROME1"
    own = _holder(header, frame, "WindowCenter")
    if window and header.get("Modality") == "CT":
        return between(*window_range(window), invert)
    if header.get("VOILUTSequence"):
        scale = between(0, 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1, invert)
        return lambda frame: scale(apply_voi_lut(frame.round().astype(np.int64), header))
    if own.get("WindowWidth") and own.get("WindowCenter") is not None:
        centre, width = (float(np.ravel(value)[0]) for value in (own.WindowCenter, own.WindowWidth))
        if own.get("VOILUTFunction") == "SIGMOID":
            scale = between(-1, 1, invert)
            return lambda frame: scale(np.tanh(2 * (frame - centre) / width))
        if width > 1:
            return between(centre - width / 2, centre + width / 2 - 1, invert)
    plain_bytes = header.get("BitsStored") == 8 and 0 <= values.min() <= values.max() <= 255
    low, high = (0.0, 255.0) if plain_bytes else own_range(values)
    return between(low, high, invert)


def _placement(frames: list[tuple[Any, int]]) -> tuple[Sequence[int], np.ndarray | None]:
    """The frames' order along their normal, and NIfTI's affine for them, if they form a volume."""
    direction = _geometry(*frames[0], "ImageOrientationPatient")
    spacing = _geometry(*frames[0], "PixelSpacing")
    positions = [_geometry(*frame, "ImagePositionPatient") for frame in frames]
    if direction is None or any(position is None for position in positions):
        return range(len(frames)), None
    across, down = direction[:3], direction[3:]
    normal = np.cross(across, down)
    depths = np.array(positions) @ normal
    if (steps := np.diff(np.sort(depths))).min() < 1e-3:
        return range(len(frames)), None
    row_step, column_step = (1, 1) if spacing is None else spacing
    axes = np.column_stack([normal * np.median(steps), down * row_step, across * column_step])
    affine = np.eye(4)
    affine[:3, :3] = np.diag([-1, -1, 1]) @ axes  # DICOM counts to the left and the back
    return depths.argsort().tolist(), affine


def _geometry(header: Any, frame: int, keyword: str) -> np.ndarray | None:
    value = _holder(header, frame, keyword).get(keyword)
    return np.array(value, float) if value else None


def _holder(header: Any, frame: int, keyword: str) -> Any:
    """The part of a file that holds an attribute for one frame."""
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]
    items = (item for group in groups for item in group.get(FRAME_SEQUENCES[keyword], []))
    return next(items, header)
