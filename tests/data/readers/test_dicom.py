"""DICOM as scanners and exports write it, against the standard's formulas."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from medlib.data.readers.decode import decode
from medlib.data.readers.folders import read_class_folders
from medlib.data.readers.volumes import VIEWS, Unreadable
from medlib.recipe import Preprocessing
from tests.helpers import write_dicom

VOLUME = np.random.default_rng(0).integers(0, 2000, (5, 12, 12))
AXIAL = np.array([1, 0, 0, 0, 1, 0.0])
OTHER_OBJECTS = [
    {"SOPClassUID": uid.RTDoseStorage},
    {"SOPClassUID": uid.SegmentationStorage},
    {"SOPClassUID": "1.2.3.999", "Modality": "RTDOSE"},
    {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SeriesInstanceUID": "1.2.3"},
    {"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"},
    {"SeriesInstanceUID": "1.8", "SeriesNumber": 8},
]


def slice_fields(index, **changes):
    return {
        "PatientID": "P1",
        "StudyInstanceUID": "1.2",
        "SeriesInstanceUID": "1.2.3",
        "InstanceNumber": index + 1,
        "ImageOrientationPatient": AXIAL.tolist(),
        "ImagePositionPatient": [0, 0, -2 * index],
    } | changes


def write_stack(folder, names=None, change=lambda index: {}):
    for index, pixels in enumerate(VOLUME):
        fields = {k: v for k, v in slice_fields(index, **change(index)).items() if v is not None}
        write_dicom(folder / (names[index] if names else f"{index}.dcm"), pixels, **fields)
    return folder


def read(path, side=12, **options):
    [slices] = decode(str(path), Preprocessing(side, **options)).scans.values()
    return np.stack([one.image[..., 0] for one in slices])


def table(entries, first, bits, as_bytes=False):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    item.add_new("LUTData", "OW", np.array(entries, "u1" if as_bytes else "<u2").tobytes())
    return [item]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(write_stack(tmp_path_factory.mktemp("clean")), views=VIEWS)


@given(
    order=st.permutations(range(5)),
    suffix=st.sampled_from([".dcm", "", ".IMA", ".img", ".1", ".dat"]),
    others=st.lists(st.sampled_from(OTHER_OBJECTS), max_size=3),
    uids=st.sampled_from([[], ["SeriesInstanceUID"], ["SeriesInstanceUID", "StudyInstanceUID"]]),
    rounding=st.sampled_from([0, 1e-6, 1e-4]),
    has_copy=st.booleans(),
)
def test_a_series_reads_the_same_in_any_order_naming_and_company(
    clean, order, suffix, others, uids, rounding, has_copy
):
    def change(index):
        # Either side of 0.005, where rounding to two places would part them.
        tilt = [0, (0.005 + rounding * (-1) ** index) * bool(rounding), 0, 0, 0, 0]
        plane = {"ImageOrientationPatient": (AXIAL + tilt).round(7).tolist()}
        return plane | dict.fromkeys(uids, f"1.2.{index + 7}")

    with tempfile.TemporaryDirectory() as name:
        folder = write_stack(Path(name), [f"{n}{suffix}" for n in order], change)
        study = "1.2.9" if len(uids) > 1 else "1.2"
        for number, fields in enumerate(others):
            header = (
                slice_fields(2, SeriesInstanceUID="1.9", StudyInstanceUID=study, SeriesNumber=9)
                | fields
            )
            write_dicom(folder / f"{number}-other.dcm", VOLUME[0], **header)
        if has_copy:
            shutil.copy(folder / f"0{suffix}", folder / "copy")
        (folder / "notes.txt").write_text("A note")

        np.testing.assert_array_equal(read(folder, views=VIEWS), clean)
        assert len(decode(name, Preprocessing()).skipped) == 1 + len(others) + has_copy


@pytest.mark.parametrize("unplaced", [range(5), [3]])
def test_slices_with_no_position_stand_by_their_numbers(tmp_path, clean, unplaced):
    def change(index):
        return {"ImagePositionPatient": None} if index in unplaced else {}

    np.testing.assert_array_equal(read(write_stack(tmp_path, "ceabd", change)), clean[:5])


def test_a_stack_with_nothing_to_order_it_by_is_refused_and_x_rays_stay_apart(tmp_path):
    unordered = {"ImagePositionPatient": None, "InstanceNumber": None}
    write_stack(tmp_path / "dx", change=lambda _: unordered | {"Modality": "DX"})

    assert len(decode(str(tmp_path / "dx"), Preprocessing()).scans) == 5
    with pytest.raises(Unreadable, match="neither positions nor instance numbers"):
        read(write_stack(tmp_path / "ct", change=lambda _: unordered))


def test_a_dose_in_a_class_folder_is_counted_and_not_read(tmp_path, cache):
    for number, label in enumerate("aab"):
        kind = OTHER_OBJECTS[0] if number == 0 else {}
        write_dicom(tmp_path / f"d/{label}/{number}.dcm", VOLUME[number], **kind)
    manifest = read_class_folders(tmp_path / "d", cache)

    assert (len(manifest.rows), manifest.unused.path.tolist()) == (2, ["a/0.dcm"])


@pytest.mark.parametrize(
    ("largest", "bits", "as_bytes"),
    [(255, 8, True), (255, 8, False), (255, 16, False), (4095, 16, False), (65535, 12, False)],
)
def test_a_voi_table_of_any_width_spans_black_to_white(tmp_path, largest, bits, as_bytes):
    curve = np.array([0, 0.2, 0.6, 1])
    tables = table((curve * largest).round(), 10, bits, as_bytes)
    path = write_dicom(tmp_path / "a.dcm", [[3, 11], [12, 99]], VOILUTSequence=tables)

    assert read(path, 2).ravel().tolist() == (255 * curve).round().tolist()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ModalityLUTSequence": table([300, 100, 0, 200], 0, 12)}, [255, 85, 0, 170]),
        ({"PixelPaddingValue": 3}, [0, 128, 255, 0]),
        ({"PixelPaddingValue": 0, "PhotometricInterpretation": "MONOCHROME1"}, [0, 255, 127, 0]),
        ({"PixelPaddingValue": 1, "PixelPaddingRangeLimit": 0}, [0, 0, 0, 255]),
        ({"PresentationLUTShape": "INVERSE"}, [255, 170, 85, 0]),
        (
            {"WindowCenter": 2, "WindowWidth": 4, "VOILUTFunction": "LINEAR_EXACT"},
            [0, 64, 128, 191],
        ),
    ],
)
def test_display_attributes(tmp_path, fields, expected):
    path = write_dicom(tmp_path / "a.dcm", [[0, 1], [2, 3]], **fields)

    assert read(path, 2).ravel().tolist() == expected


@pytest.mark.parametrize("keyword", ["PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio"])
def test_tall_pixels_are_shown_in_proportion(tmp_path, keyword):
    path = write_dicom(
        tmp_path / "a.dcm", np.ones((6, 12)), **{keyword: [2, 1]}, WindowCenter=0, WindowWidth=2
    )

    assert read(path, fit="pad").min() == 255


def test_content_decides_what_a_file_is(tmp_path):
    expected = read(path := write_dicom(tmp_path / "a.dcm", VOLUME[0]))
    bare = pydicom.dcmread(path)
    bare.preamble, bare.file_meta = None, pydicom.FileMetaDataset()
    bare.save_as(tmp_path / "bare", implicit_vr=True, little_endian=True)
    Image.fromarray(expected[0]).save(tmp_path / "picture.dcm", "PNG")

    for other in shutil.copy(path, tmp_path / "a.png"), tmp_path / "bare", tmp_path / "picture.dcm":
        np.testing.assert_array_equal(read(other), expected)


def test_a_voi_table_starts_below_zero_whatever_values_the_image_has(tmp_path):
    tables = table(np.linspace(0, 65535, 2048), 2**16 - 1024, 16)
    path = write_dicom(
        tmp_path / "a.dcm", [[1024, 2047]] * 2, VOILUTSequence=tables, RescaleIntercept=-1024
    )

    assert read(path, 2)[0, 0].tolist() == [128, 255]


def test_blank_and_placeholder_values_are_absent_and_a_padded_slice_is_black(tmp_path, clean):
    blank = {"PixelSpacing": ["", ""], "WindowCenter": ["", ""], "WindowWidth": ["", ""]}
    blank |= {"ImageOrientationPatient": [0] * 6, "ImagePositionPatient": [0] * 3}
    shutil.copy(write_stack(tmp_path, change=lambda _: blank) / "2.dcm", tmp_path / "copy.dcm")
    np.testing.assert_array_equal(read(tmp_path), clean[:5])

    padded = slice_fields(5, **blank, PixelPaddingValue=4095)
    write_dicom(tmp_path / "5.dcm", np.full((12, 12), 4095), **padded)
    assert read(tmp_path).max(axis=(1, 2)).clip(max=200).tolist() == [200] * 5 + [0]


def test_what_has_no_uids_is_not_merged_or_dropped(tmp_path):
    nameless = {"SeriesInstanceUID": None, "StudyInstanceUID": None}
    for offset in 0, 1:
        write_stack(
            tmp_path / str(offset),
            change=lambda n, at=offset: nameless | {"ImagePositionPatient": [0, 0, 2 * n + at]},
        )
    write_dicom(tmp_path / "ray.dcm", VOLUME[0], PatientID="P1", Modality="DX")

    assert sorted(map(len, decode(str(tmp_path), Preprocessing()).scans.values())) == [1, 5, 5]


def test_slices_with_uids_of_their_own_may_lack_one(tmp_path):
    (write_stack(tmp_path, change=lambda n: {"SeriesInstanceUID": f"1.{n}"}) / "2.dcm").unlink()

    assert len(read(tmp_path)) == 4
