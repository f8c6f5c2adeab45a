import copy
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from benchmarks.invented import write_organs
from medlib.data.pixels import PixelCache
from medlib.data.readers import medmnist
from medlib.data.readers.download import md5
from medlib.errors import InputError
from medlib.recipe import Preprocessing
from medlib.squares import Squares
from medlib.studies import MedMNISTResampling, MedMNISTViews
from tests.helpers import SMALL_ORGANS


@pytest.fixture
def mirror(server, monkeypatch):
    """MedMNIST's catalogue, with every address on our own server."""
    catalogue = copy.deepcopy(medmnist.catalogue())
    for flag, info in catalogue.items():
        for suffix in "", "_64", "_128", "_224":
            info[f"url{suffix}"] = f"{server.url}/{flag}{suffix}.npz"
    monkeypatch.setattr(medmnist, "catalogue", lambda: catalogue)

    def publish(suffix="", side=28):
        write_organs(server.folder, SMALL_ORGANS, suffix, side)
        for flag in medmnist.ORGAN_VIEWS:
            catalogue[flag][f"MD5{suffix}"] = md5(server.folder / f"{flag}{suffix}.npz")

    return publish


@pytest.mark.parametrize(
    ("image_size", "side"), [(28, 28), (32, 28), (64, 64), (96, 128), (224, 224)]
)
def test_the_right_size_is_downloaded_once(server, mirror, cache, image_size, side):
    suffix = "" if side == 28 else f"_{side}"
    mirror(suffix, side)
    cache = PixelCache(cache.store, Preprocessing(image_size))
    medmnist.read_organs(None, cache)
    manifest = medmnist.read_organs(None, cache)

    assert server.requests == [f"/organ{view}mnist{suffix}.npz" for view in "acs"]
    assert manifest.name == "Organ{A,C,S}MNIST"
    assert Squares(manifest.pixels)[:].shape == (330, image_size, image_size, 1)


def test_each_image_keeps_its_organ_view_and_split(tmp_path, cache):
    folder = write_organs(tmp_path / "organs", SMALL_ORGANS)
    manifest = medmnist.read_organs(folder, cache)

    rows = manifest.rows.query("label == 'liver' and domain == 'coronal' and split == 'validation'")
    source = np.load(folder / "organcmnist.npz")
    expected = source["val_images"][source["val_labels"][:, 0] == 6]
    np.testing.assert_array_equal(
        Squares(manifest.pixels)[:][sorted(rows.position), ..., 0], expected
    )
    assert manifest.name.startswith("Files laid out as")


def test_a_failed_download_says_where_to_put_the_file(mirror, cache):
    where = cache.store.root / "downloads" / "organamnist.npz"

    with pytest.raises(InputError, match=f"Could not download.*save it as {where}"):
        medmnist.read_organs(None, cache)


def test_a_download_with_the_wrong_checksum_is_not_kept(server, mirror, cache):
    mirror()
    (server.folder / "organamnist.npz").write_bytes(b"a login page")

    with pytest.raises(InputError, match="wrong checksum"):
        medmnist.read_organs(None, cache)
    assert not list(cache.store.folder("downloads").iterdir())


def test_a_damaged_download_is_fetched_again(server, mirror, cache, caplog):
    mirror()
    medmnist.read_organs(None, cache)
    (cache.store.root / "downloads/organamnist.npz").write_bytes(b"")

    assert len(medmnist.read_organs(None, cache).rows) == 330
    assert (len(server.requests), "damaged" in caplog.text) == (4, True)


def test_the_papers_earlier_release_can_be_put_there_by_hand(server, mirror, cache, monkeypatch):
    folder = write_organs(cache.store.folder("downloads"), SMALL_ORGANS)
    monkeypatch.setattr(medmnist, "EARLIER_MD5S", {p.name: md5(p) for p in folder.iterdir()})
    assert len(medmnist.read_organs(None, cache).rows) == 330
    assert not server.requests


def test_a_folder_that_lacks_a_view_names_the_file(tmp_path, cache):
    folder = write_organs(tmp_path / "organs", SMALL_ORGANS)
    (folder / "organsmnist.npz").unlink()

    with pytest.raises(InputError, match=r"organsmnist\.npz is missing"):
        medmnist.read_organs(folder, cache)


@pytest.mark.parametrize(("flag", "channels"), [("breastmnist", 1), ("retinamnist", 3)])
def test_real_files_pass_the_published_checksums(shared, server, mirror, cache, flag, channels):
    shutil.copy(shared / "medmnist" / f"{flag}.npz", server.folder)
    manifest = medmnist.read_medmnist(flag, {flag: "all"}, None, cache)

    published = medmnist.catalogue()[flag]["n_samples"]
    assert [counts.sum() for counts in manifest.counts.values()] == list(published.values())
    assert Squares(manifest.pixels)[:].shape[-1] == channels


def test_the_paper_preset_plans_14000_trainings_on_the_real_counts(shared, tmp_path, miniature):
    labels = pd.read_csv(shared / "label_files/organmnist_train_labels.csv")
    counts = {
        view: {"train": sizes.to_numpy(), "val": [95] * 11, "test": [20] * 11}
        for view, sizes in pd.crosstab(labels["class"], labels.id.str[0]).items()
    }
    data = write_organs(tmp_path / "organs", counts)
    study = MedMNISTViews(**miniature | {"preset": "paper", "data": data, "epochs": None})

    assert len(study.runs) == 14_000
    assert sum(run.image_passes for run in study.runs.values()) == pytest.approx(6e9, rel=0.1)


@pytest.mark.parametrize(("smallest", "caps"), [(595, (600, 95)), (40, (40, 20))])
def test_resampling_caps_every_cell(tmp_path, miniature, smallest, caps):
    sizes = {"train": [smallest, smallest + 99, 1], "val": [caps[1], caps[1] + 25], "test": [2, 2]}
    data = write_organs(tmp_path / "organs", dict.fromkeys("acs", sizes))
    amounts = MedMNISTResampling(**miniature, data=data, sampling_percents=[50, 100]).amounts()

    assert [(a.series, a.x) for a in amounts[1::2]] == [("original", 100), ("uniform", 100)]
    assert (amounts[1].train.max(), amounts[1].validation.max()) == (smallest + 99, caps[1] + 25)
    assert (amounts[3].train.max(), amounts[3].validation.max()) == caps
    assert amounts[2].train.max() == caps[0] / 2


def test_planning_does_not_import_torch(tmp_path, miniature):
    parameters = miniature | {"data": str(write_organs(tmp_path / "organs", SMALL_ORGANS))}
    script = (
        "import sys, medlib.page, medlib.studies as studies\n"
        f"print(len(studies.MedMNISTViews(**{parameters!r}).runs) > 0, 'torch' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
