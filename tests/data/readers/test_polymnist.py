import gzip
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from medlib.data.readers import mnist, polymnist
from medlib.data.readers.download import md5
from medlib.errors import InputError
from medlib.grid.distributions import DISTRIBUTIONS
from medlib.squares import Squares
from medlib.studies import PolyMNIST, PolyMNISTControl
from tests.helpers import store_predictions, write_mnist


@pytest.fixture
def digits(tmp_path):
    return write_mnist(tmp_path / "mnist")


@pytest.fixture
def flat_backgrounds(tmp_path):
    folder = tmp_path / "backgrounds"
    folder.mkdir()
    Image.new("RGB", (40, 30), (10, 20, 30)).save(folder / "a.png")
    Image.new("L", (28, 28), 200).save(folder / "b.png")
    (folder / "notes.txt").write_text("not an image")
    return [folder]


def weight(index, count, mean, sd):
    def mass(k):
        return math.erf((k + 1 - mean) / sd / 2**0.5) - math.erf((k - mean) / sd / 2**0.5)

    return mass(index) / max(map(mass, range(count)))


def test_the_24_count_matrices_follow_the_formula():
    assert len(DISTRIBUTIONS) == 24
    for digit_sd, mean, sd in itertools.product((3, 5, 9, 17), (0, 2), (1, 3, 5)):
        counts = DISTRIBUTIONS[f"d{digit_sd}_m{mean}_s{sd}"].counts((10, 5), 1000)
        for matrix, most in zip(counts, (750, 250), strict=True):
            assert matrix.tolist() == [
                [
                    round(most * weight(d, 10, 0, digit_sd) * weight(m, 5, mean, sd))
                    for m in range(5)
                ]
                for d in range(10)
            ]


def test_four_distributions_leave_a_modality_with_no_training_image():
    train = {name: d.counts((10, 5), 1000)[0] for name, d in DISTRIBUTIONS.items()}

    assert [name for name, counts in train.items() if 0 in counts.sum(axis=0)] == [
        f"d{sd}_m0_s1" for sd in (3, 5, 9, 17)
    ]


def test_ink_above_128_inverts_every_channel(digits, flat_backgrounds, cache):
    manifest = polymnist.from_mnist(digits, flat_backgrounds, cache)
    source, pixels = mnist.read_digits(digits, cache.store), Squares(manifest.pixels)[:]

    assert manifest.domains == ("m0", "m1")
    for row in manifest.rows.itertuples():
        colour = np.array([10, 20, 30] if row.domain == "m0" else [200] * 3)
        ink = source.images[int(row.patient), :, :, None] > 128
        np.testing.assert_array_equal(pixels[row.position], np.where(ink, 255 - colour, colour))
        assert row.label == str(source.labels[int(row.patient)])
        assert (row.split == "test") == source.is_test[int(row.patient)]


def test_no_handwriting_is_in_two_splits(flat_backgrounds, cache):
    """On flat backgrounds one handwriting is one image, so this does not rely on `patient`."""
    photographs = polymnist._photographs(flat_backgrounds)
    rows = polymnist.generate("", mnist.shipped_digits(), photographs, cache, "").rows
    pixels = np.load(next(cache.store.root.glob("pixels/*/*.npy")))[rows.position, :, :, 0]
    shapes = [np.packbits(image != image[0, 0]).tobytes() for image in pixels]

    splits = rows.split.groupby(pd.Series(shapes))
    assert (splits.size() == 2).all()
    assert (splits.nunique() == 1).all()
    assert rows.split.value_counts().to_dict() == {"train": 6000, "validation": 2000, "test": 2000}


def test_generation_is_seeded(digits, cache):
    first = polymnist.from_mnist(digits, None, cache)
    first.pixels.unlink()

    pd.testing.assert_frame_equal(polymnist.from_mnist(digits, None, cache).rows, first.rows)


def test_the_full_dataset_has_the_papers_sizes(shared, miniature):
    study = PolyMNIST(**miniature, data=shared / "mnist", preset="paper", cells=[[2, "m3"]])
    manifest, amounts = study.manifest, study.amounts()

    sizes = {split: np.unique(counts).tolist() for split, counts in manifest.counts.items()}
    assert sizes == {"train": [3750], "validation": [1250], "test": [891]}
    assert manifest.rows.groupby("patient").split.nunique().max() == 1
    assert [a.x for a in amounts[:24]] == sorted(a.x for a in amounts[:24])
    for model, images in (
        ("multi-domain", 37_500),
        ("specialized-upsampled", 37_500),
        ("specialized", 7500),
    ):
        [run], *_ = study.plan.trials[model, study.plan.design.amounts[-1], 0, 42, 13]
        assert len(run.selection.train) == images


def test_mnist_is_downloaded_when_no_data_is_given(server, monkeypatch, miniature):
    write_mnist(server.folder)
    monkeypatch.setattr(mnist, "URL", server.url)
    monkeypatch.setattr(mnist, "MD5S", {n: md5(server.folder / f"{n}.gz") for n in mnist.MD5S})

    assert PolyMNIST(**miniature).manifest.shape == (10, 5)
    assert len(server.requests) == 4


def test_idx_files_may_be_unpacked_and_in_torchvisions_folder(digits, tmp_path, cache):
    raw = tmp_path / "data/MNIST/raw"
    raw.mkdir(parents=True)
    for path in digits.iterdir():
        (raw / path.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(path.read_bytes()))

    unpacked, packed = (mnist.read_digits(f, cache.store) for f in (tmp_path / "data", digits))
    np.testing.assert_array_equal(unpacked.images, packed.images)


def test_missing_and_damaged_idx_files_are_named(digits, cache):
    labels = digits / "t10k-labels-idx1-ubyte.gz"
    labels.write_bytes(labels.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"t10k-labels-idx1-ubyte\.gz is damaged"):
        mnist.read_digits(digits, cache.store)

    labels.unlink()
    with pytest.raises(InputError, match=r"t10k-labels-idx1-ubyte\.gz is missing"):
        mnist.read_digits(digits, cache.store)


def test_unusable_backgrounds_are_refused(digits, flat_backgrounds, table, miniature):
    Image.new("L", (27, 99)).save(flat_backgrounds[0] / "c.png")
    for data, backgrounds, message in [
        (digits, flat_backgrounds, "c.png is under 28 px"),
        (digits, flat_backgrounds[0] / "a.png", "two images or more"),
        (digits, ["gone.png"], "gone.png is no readable image"),
        (table, flat_backgrounds, "need MNIST's IDX files"),
    ]:
        with pytest.raises(InputError, match=message):
            PolyMNIST(**miniature, data=data, backgrounds=backgrounds).run()


def test_the_released_layout_is_read(tmp_path, miniature):
    for split, modality, number, digit in itertools.product(
        ("train", "test"), (0, 1), range(4), (3, 7)
    ):
        path = tmp_path / f"MMNIST/{split}/m{modality}/{number}.{digit}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (28, 28), (digit, modality, number + 9 * (split == "test"))).save(path)
    manifest = PolyMNIST(**miniature, data=tmp_path).manifest

    rows, colours = manifest.rows, Squares(manifest.pixels)[:][manifest.rows.position, 0, 0]
    assert rows.label.tolist() == [str(red) for red in colours[:, 0]]
    assert rows.domain.tolist() == [f"m{green}" for green in colours[:, 1]]
    assert rows.split.value_counts().to_dict() == {"test": 16, "train": 12, "validation": 4}


def test_a_modality_with_no_specialist_is_compared_for_no_model(digits, miniature):
    study = PolyMNIST(
        **miniature, data=digits, distributions=["d3_m0_s1"], cells="[[0, m0], [0, m4]]"
    )
    unseen = study.manifest.rows.domain.isin(["m3", "m4"]).to_numpy()
    store_predictions(study, lambda run, t: (t + unseen[run.selection.test.indices()]) % 10)
    results = study.run()

    assert (results.auc.query("view == '(all)'")["mean"] == 1).all()
    apart = results.gaps.groupby("model").ood_accuracy.mean().fillna(-1).to_dict()
    assert apart == {"multi-domain": 0, "specialized": -1, "specialized-upsampled": -1}


def test_the_control_pairs_digits_within_one_modality(digits, miniature):
    study = PolyMNISTControl(**miniature, data=digits, cells=[[7, "m1"]], ood_levels=[100])
    [parts] = study.plan.trials.values()
    selection = parts[1][0].selection
    rows = study.manifest.rows.loc[selection.train.indices()]

    assert selection.classes == ("0 or 5", "1 or 6", "2 or 7", "3 or 8", "4 or 9")
    assert (set(rows.domain), "".join(sorted(set(rows.label)))) == ({"m1"}, "012345689")
    assert selection.train.examples().targets.tolist() == [int(label) % 5 for label in rows.label]


def test_the_control_scores_every_digit_against_one_in_five(digits, miniature):
    study = PolyMNISTControl(**miniature, data=digits)
    store_predictions(study, lambda run, targets: targets * 0 + 2)
    results = study.run()

    recall = results.auc.query("metric == 'ood_accuracy' and ood_level == 100").set_index("view")
    assert recall["mean"].to_dict() == {"(all)": 0.2} | {str(d): d % 5 == 2 for d in range(10)}
    assert results.class_count == 5
