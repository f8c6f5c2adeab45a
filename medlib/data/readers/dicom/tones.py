"""From stored values to bytes, by PS3.3 C.11: the modality's table, then the window."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom.pixels import apply_color_lut, pixel_array
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from medlib.data.readers.dicom.headers import Header, frame_count, holder, numbers
from medlib.data.readers.volumes import Display, Unreadable, between, own_range, window_range

# By whether it is implicit, and little-endian.
ENCODINGS = {
    (True, True): ImplicitVRLittleEndian,
    (False, True): ExplicitVRLittleEndian,
    (False, False): ExplicitVRBigEndian,
}


def frames_of(header: Header) -> Iterator[np.ndarray]:
    """Colour as bytes. Grey in the modality's units, such as Hounsfield's, and padding as NaN."""
    # A file with no meta information does not name its encoding.
    header.file_meta.setdefault("TransferSyntaxUID", ENCODINGS[header.original_encoding])
    try:
        pixels = pixel_array(header)
    except Exception:
        why = "its pixels are missing, damaged or in an unknown encoding"
        raise Unreadable(f"{why}: {Path(header.filename).name}") from None
    header.pop("PixelData", None)  # or a series would be in memory twice
    pixels = pixels if frame_count(header) > 1 else pixels[None]
    if header.get("PhotometricInterpretation") == "PALETTE COLOR":
        palette = apply_color_lut(np.arange(2**header.BitsStored).astype(pixels.dtype), header)[
            :, :3
        ]
        if not header.original_encoding[1] and "RedPaletteColorLookupTableData" in header:
            palette = palette.byteswap()  # pydicom reads these tables as little-endian
        white = _full_scale(palette, header.RedPaletteColorLookupTableDescriptor[2])
        return iter(between(0, white)(palette)[pixels])
    if pixels.ndim == 4:
        return iter(between(0, 2**header.BitsStored - 1)(pixels))
    return (_in_units(frame, header, index) for index, frame in enumerate(pixels))


def display_of(header: Header, frame: int, values: np.ndarray, window: str | None) -> Display:
    if values.ndim == 4:
        return np.asarray
    invert = header.get("PhotometricInterpretation") == "MONOCHROME1"
    invert |= header.get("PresentationLUTShape") == "INVERSE"
    own = holder(header, frame, "WindowCenter")
    if window and header.get("Modality") == "CT":
        return between(*window_range(window), invert)
    if (tables := own.get("VOILUTSequence")) and "LUTData" in tables[0]:
        entries = _entries(tables[0], header)
        scale = between(0, _full_scale(entries, tables[0].LUTDescriptor[2]), invert)
        intercept = float(holder(header, frame, "RescaleSlope").get("RescaleIntercept") or 0)
        first = _first_mapped(tables[0], header.get("PixelRepresentation") == 1 or intercept < 0)
        return lambda frame: scale(_looked_up(frame, entries, first))
    centres, widths = (numbers(own, keyword) for keyword in ("WindowCenter", "WindowWidth"))
    if centres is not None and widths is not None and widths[0]:
        centre, width = float(centres[0]), float(widths[0])
        if own.get("VOILUTFunction") == "SIGMOID":
            scale = between(-1, 1, invert)
            return lambda frame: scale(np.tanh(2 * (frame - centre) / width))
        if own.get("VOILUTFunction") == "LINEAR_EXACT":
            return between(centre - width / 2, centre + width / 2, invert)
        if width > 1:
            return between(centre - width / 2, centre + width / 2 - 1, invert)
    if np.isnan(values[0]).all() and np.isnan(values).all():
        return between(0, 1)
    is_bytes = header.get("BitsStored") == 8 and 0 <= np.nanmin(values) <= np.nanmax(values) <= 255
    low, high = (0.0, 255.0) if is_bytes else own_range(values)
    return between(low, high, invert)


def _in_units(stored: np.ndarray, header: Header, frame: int) -> np.ndarray:
    values, own = stored.astype(np.float32), holder(header, frame, "RescaleSlope")
    if tables := own.get("ModalityLUTSequence"):
        first = _first_mapped(tables[0], stored.dtype.kind == "i")
        values = _looked_up(values, _entries(tables[0], header), first)
    else:
        values *= float(own.get("RescaleSlope") or 1)
        values += float(own.get("RescaleIntercept") or 0)
    if isinstance(padding := header.get("PixelPaddingValue"), int):
        limit = header.get("PixelPaddingRangeLimit")
        # A signed value is often written as unsigned, which this cast undoes.
        ends = np.array([padding, limit if isinstance(limit, int) else padding]).astype(
            stored.dtype
        )
        values[(ends.min() <= stored) & (stored <= ends.max())] = np.nan
    return values


def _entries(table: Header, header: Header) -> np.ndarray:
    """Whatever width the table declares, its length tells bytes from words."""
    count, data = table.LUTDescriptor[0] % 2**16 or 2**16, table.LUTData
    word = "<u2" if header.original_encoding[1] else ">u2"
    data = data if isinstance(data, bytes) else np.array(data, ndmin=1).astype(word).tobytes()
    return np.frombuffer(data, word if len(data) >= 2 * count else np.uint8)[:count]


def _first_mapped(table: Header, is_signed: bool) -> int:
    first = table.LUTDescriptor[1]
    return first - 2**16 if is_signed and first >= 2**15 else first


def _looked_up(values: np.ndarray, entries: np.ndarray, first: int) -> np.ndarray:
    places = (np.nan_to_num(values).round() - first).clip(0, len(entries) - 1).astype(np.intp)
    return np.where(np.isnan(values), np.float32(np.nan), entries[places].astype(np.float32))


def _full_scale(entries: np.ndarray, declared_bits: int) -> int:
    """White. Where the entries are narrower or wider than declared, it is the largest of them."""
    largest = int(entries.max())
    return 2**declared_bits - 1 if largest.bit_length() == declared_bits else largest
