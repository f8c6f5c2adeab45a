"""DICOM and NIfTI: grey levels, orientation, and volumes through a study."""

import itertools
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import pixels as dicom_pixels

from medlib import metrics
from medlib.data.readers.decode import decode
from medlib.data.readers.dicom import read_file, read_files
from medlib.data.readers.volumes import VIEWS, Unreadable, read_nifti
from medlib.errors import InputError
from medlib.predict import predict
from medlib.recipe import Preprocessing
from medlib.studies import YourGrid, YourTask
from tests.helpers import store_predictions, write_dicom, write_nifti, write_series

# Towards the feet, the back and the patient's left, with every voxel distinct.
BODY = np.arange(6 * 8 * 10).reshape(6, 8, 10)


def shown(path, window=None):
    scan = read_file(str(path), window)
    return scan.display(scan.values[0])


@pytest.mark.parametrize(
    ("fields", "window", "expected"),
    [
        ({}, None, [0, 125, 130, 135, 255]),
        ({}, "brain", [0, 0, 128, 255, 255]),
        ({"WindowCenter": [80.5, 9], "WindowWidth": [161, 9]}, None, [0, 0, 64, 128, 255]),
        ({"PhotometricInterpretation": "MONOCHROME1"}, None, [255, 130, 125, 120, 0]),
        ({"Modality": "MR"}, "brain", [0, 125, 130, 135, 255]),
    ],
)
def test_rescale_window_and_polarity(tmp_path, fields, window, expected):
    hounsfield = np.array([[-1000, 0, 40, 80, 1040]])
    rescale = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}
    path = write_dicom(tmp_path / "a.dcm", (hounsfield + 1000) * 2, **rescale, **fields)

    assert shown(path, window)[0].tolist() == expected


@pytest.mark.parametrize(
    ("plane", "stored"),
    [
        ((1, 0, 0, 0, 1, 0), BODY[::-1]),
        ((-1, 0, 0, 0, 1, 0), BODY[:, :, ::-1]),
        ((1, 0, 0, 0, 0, -1), BODY.transpose(1, 0, 2)),
        ((0, 1, 0, 0, 0, -1), BODY.transpose(2, 0, 1)[::-1]),
    ],
)
def test_a_series_stands_the_same_way_however_it_was_acquired(tmp_path, plane, stored):
    write_series(tmp_path, stored, plane)
    write_dicom(tmp_path / "scout.dcm", BODY[0], SeriesInstanceUID="1.2.4")
    [scan] = read_files(list(map(str, tmp_path.iterdir())), None, {})

    np.testing.assert_array_equal(scan.values, BODY)


def test_nifti_stands_the_same_way_in_all_48_orientations(tmp_path):
    # NIfTI counts to the right, the front and the top.
    upright = nibabel.Nifti1Image(BODY.T[::-1, ::-1, ::-1].astype(np.int16), np.diag([1, 2, 3, 1]))
    for axes, flips in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        nibabel.save(upright.as_reoriented(np.column_stack([axes, flips])), tmp_path / "a.nii")
        scan = read_nifti(str(tmp_path / "a.nii"), None)

        np.testing.assert_array_equal(scan.values, BODY)
        assert scan.spacing == [3, 2, 1]


def test_thick_slices_are_stretched_to_their_true_proportions(tmp_path):
    write_series(tmp_path, np.ones((4, 40, 40)), step=5)
    [scan] = read_files(list(map(str, tmp_path.iterdir())), None, {})

    shapes = [(view, pixels.shape) for view, pixels in scan.slices(VIEWS, 1)]
    assert shapes == [("axial", (40, 40)), ("coronal", (20, 40)), ("sagittal", (20, 40))]


def test_frames_without_positions_are_one_volume_that_cannot_be_turned(tmp_path):
    path = str(write_dicom(tmp_path / "IM0001", BODY))
    slices = decode(path, Preprocessing(slices=3)).scans[path]

    assert (len(slices), len({image.volume for image in slices})) == (3, 1)
    with pytest.raises(Unreadable, match="cannot be cut another way"):
        decode(path, Preprocessing(views=("coronal",)))


def test_a_localiser_is_skipped_and_a_damaged_slice_is_not(tmp_path):
    write_series(tmp_path / "ct", BODY)
    write_series(
        tmp_path / "scout", BODY[:3], SeriesInstanceUID="1.9", ImageType=["A", "LOCALIZER"]
    )
    [slices], skipped = (part.values() for part in decode(str(tmp_path), Preprocessing()))
    assert (len(slices), len(skipped)) == (len(BODY), 3)

    (tmp_path / "ct/7.dcm").write_bytes(b"")
    with pytest.raises(Unreadable, match="a file of its series is damaged"):
        decode(str(tmp_path), Preprocessing())


def test_a_volume_that_shares_some_slices_with_a_test_volume_is_dropped_whole(
    miniature_task, tmp_path
):
    rng = np.random.default_rng(0)
    for split, label, number in itertools.product(("train", "val", "test"), "ab", range(2)):
        write_nifti(
            tmp_path / f"d/{split}/{label}/{number}.nii", rng.integers(99, size=(16, 16, 6))
        )
    shared = nibabel.load(tmp_path / "d/test/a/0.nii").get_fdata()
    write_nifti(
        tmp_path / "d/train/a/0.nii",
        np.dstack([shared[:, :, :2], rng.integers(99, size=(16, 16, 4))]),
    )
    paths = set(YourTask(**miniature_task, data=tmp_path / "d").manifests[0].rows.path)

    assert len(paths) == 11 and "train/a/0.nii" not in paths


def test_two_images_at_one_position_are_refused(tmp_path):
    with pytest.raises(Unreadable, match="several images at one position"):
        decode(str(write_series(tmp_path, BODY, step=0)), Preprocessing())


def test_every_file_that_pydicom_ships_is_shown_as_it_shows_it_or_refused():
    decoded = set()
    for path in sorted(Path(pydicom.__file__).parent.glob("data/test_files/*.dcm")):
        try:
            decode(str(path), Preprocessing())
        except Unreadable:
            with pytest.raises(Exception):  # noqa: B017
                dicom_pixels.pixel_array(pydicom.dcmread(path))
            continue
        header = pydicom.dcmread(path, force=True)
        header.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
        frames = (
            header.pixel_array
            if int(header.get("NumberOfFrames") or 1) > 1
            else header.pixel_array[None]
        )
        if header.PhotometricInterpretation == "PALETTE COLOR":
            frames = dicom_pixels.apply_color_lut(frames, header)
        elif frames.ndim == 3:
            frames = dicom_pixels.apply_voi_lut(
                dicom_pixels.apply_modality_lut(frames, header), header
            )
        scan = read_file(str(path), None)
        if scan.spacing is None and np.ptp(frames):
            assert np.corrcoef(scan.display(scan.values).ravel(), frames.ravel())[0, 1] > 0.999, (
                path
            )
        decoded.add(header.file_meta.TransferSyntaxUID.keyword)

    assert decoded >= {
        "JPEG2000",
        "JPEGBaseline8Bit",
        "JPEGLosslessSV1",
        "JPEGLSLossless",
        "RLELossless",
    }


def test_every_file_that_nibabel_ships_is_its_canonical_volume_or_refused():
    outcomes = []
    for path in sorted(Path(nibabel.__file__).parent.glob("tests/data/*.nii*")):
        try:
            scan = read_nifti(str(path), None)
        except Unreadable as error:
            outcomes.append(str(error))
            continue
        canonical = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata()
        np.testing.assert_allclose(scan.values, canonical[::-1, ::-1, ::-1].T)
        outcomes.append("shown")

    assert {"shown", "it has four dimensions; save one volume of it"} <= set(outcomes)


@pytest.fixture
def volumes(tmp_path):
    """Class folders of NIfTI volumes and DICOM series; the sick ones are denser in one corner."""
    rng = np.random.default_rng(0)
    for number, label in itertools.product(range(10), ("sick", "well")):
        volume = rng.integers(0, 40, (10, 16, 16))
        volume[:, :10, :10] += 40 * (label == "sick")
        place = tmp_path / "scans" / label / f"scan{number}"
        if number % 2:
            write_nifti(place.with_suffix(".nii.gz"), volume.T[::-1, ::-1])
        else:
            write_series(place, volume, PatientID=f"SECRET-{label}{number}", PatientName="SECRET")
    return tmp_path / "scans"


@pytest.mark.slow
def test_volumes_are_split_scored_and_predicted_whole(miniature_task, volumes, tmp_path):
    options = {"methods": ["linear"], "window": "brain", "slices": 3, "max_test_images": 9}
    study = YourTask(**miniature_task | options | {"epochs": 20}, data=volumes)
    results = study.run()
    best, rows = results.best(), study.manifests[0].rows

    assert rows.groupby("path").split.agg(["size", "nunique"]).to_numpy().tolist() == [[3, 1]] * 20
    assert (len(best.targets), len(best.run.selection.test)) == (3, 9)
    assert results.means.score.item() == 1
    table = predict(study.out / "model", [volumes / path for path in rows.path[best.entry.scored]])
    np.testing.assert_allclose(
        table.iloc[:, 2:], metrics.probabilities(best.logits, False), atol=2e-3
    )
    lone = [write_dicom(tmp_path / f"rays/{n}.dcm", BODY[n]) for n in range(3)]
    assert predict(study.out / "model", tmp_path / "rays").path.tolist() == list(map(str, lone))
    written = [
        *study.out.glob("*.*"),
        *study.out.glob("model/*.json"),
        *study.store.root.glob("*/*.json"),
    ]
    assert not any(b"SECRET" in path.read_bytes() for path in written)


@pytest.mark.slow
def test_a_view_can_be_the_domain(miniature, volumes):
    study = YourGrid(
        **miniature, data=volumes, views=list(VIEWS), slices=2, sampling_percents=[100]
    )
    assert study.manifest.domains == VIEWS
    assert study.manifest.rows.groupby("path").split.nunique().max() == 1

    store_predictions(study, lambda run, targets: targets)
    assert (study.run().scores.ood_accuracy == 1).all()


@pytest.mark.parametrize("keyword", ["PatientID", "StudyInstanceUID"])
def test_dicom_patients_stay_in_one_split_without_their_ids_showing(
    miniature_task, tmp_path, keyword
):
    rng = np.random.default_rng(0)
    for label, patient, image in itertools.product("ab", range(8), range(3)):
        path = tmp_path / "rays" / label / f"{patient}-{image}.dcm"
        write_dicom(
            path,
            rng.integers(0, 99, (16, 16)),
            **{"PatientID": "SECRET", keyword: f"1.2.9876.{patient}"},
        )
    rows = YourTask(**miniature_task, data=tmp_path / "rays").manifests[0].rows

    assert rows.groupby(rows.path.str[2]).split.nunique().tolist() == [1] * 8
    assert "SECRET" not in rows.to_csv() and "2.9876" not in rows.to_csv()

    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(InputError, match=r"7-2\.dcm \(its pixels are missing, damaged") as refusal:
        YourTask(**miniature_task, data=tmp_path / "rays").run()
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_volumes_stand_as_the_same_nifti_does(tmp_path, suffix):
    affine = np.array([[0, 0, 3, 0], [-1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 0, 1]])
    nifti = str(write_nifti(tmp_path / "a.nii", BODY, affine))
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti), other := str(tmp_path / f"b{suffix}"))
    ours, theirs = (decode(p, Preprocessing(views=VIEWS)).scans[p] for p in (other, nifti))

    assert [one.digest for one in ours] == [one.digest for one in theirs]
