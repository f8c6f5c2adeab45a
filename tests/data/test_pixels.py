import multiprocessing
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

from medlib.data.readers import parallel
from medlib.data.readers.decode import decode, read_image, shrink
from medlib.data.readers.volumes import Unreadable
from medlib.recipe import Preprocessing
from medlib.squares import Squares

GREY = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
GREY[0, :2] = 0, 255


def save(path, pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def of_files(cache, paths):
    return cache.of_files(list(map(str, paths)), paths)


def test_the_same_pixels_have_one_digest_in_any_file(tmp_path, cache):
    paths = [
        save(tmp_path / "grey.png", GREY),
        save(tmp_path / "rgb.bmp", GREY, "RGB"),
        save(tmp_path / "rgba.png", GREY, "RGBA"),
        save(tmp_path / "palette.gif", GREY),
        save(tmp_path / "twelve_bits.png", GREY.astype(np.uint16) * 16),
        save(tmp_path / "float.tif", GREY.astype(np.float32) / 255),
    ]
    pixels = of_files(cache, paths)

    assert len(np.unique(pixels.index["digest"], axis=0)) == 1
    np.testing.assert_array_equal(Squares(pixels.path)[:], np.tile(GREY[..., None], (6, 1, 1, 1)))


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6

    upright = read_image(save(tmp_path / "turned.png", GREY, exif=exif))
    np.testing.assert_array_equal(upright, np.rot90(GREY, -1))


def test_a_large_jpeg_is_decoded_small_to_nearly_the_same_square(tmp_path):
    large = np.asarray(Image.fromarray(GREY).resize((2200, 2100)))
    path = save(tmp_path / "large.jpg", large, quality=95)
    [[drafted]] = decode(str(path), Preprocessing()).scans.values()

    exact = shrink(read_image(path), Preprocessing())
    assert np.abs(drafted.image.astype(int) - exact.image).mean() < 2


def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path):
    path = tmp_path / "huge.pgm"
    path.write_bytes(b"P5 13000 13000 255\n")

    with pytest.raises(Unreadable, match="over 160,000,000 pixels"):
        decode(str(path), Preprocessing())


def test_grey_images_survive_a_later_colour_one(cache):
    colour = np.stack([GREY, GREY.T, GREY], axis=-1)
    stored = Squares(cache.of_arrays("mixed", lambda: [GREY, GREY.T, colour, GREY]).path)[:]

    np.testing.assert_array_equal(stored[2], colour)
    np.testing.assert_array_equal(stored[[0, 3]], np.tile(GREY[..., None], (2, 1, 1, 3)))


def test_crop_keeps_the_centre_and_stretch_keeps_everything():
    wide = np.zeros((28, 84), np.uint8)
    wide[:, 28:56] = GREY

    np.testing.assert_array_equal(shrink(wide, Preprocessing(fit="crop"))[0][..., 0], GREY)
    assert shrink(wide, Preprocessing())[0][:, :8].max() == 0


def test_files_are_decoded_once_and_again_when_one_changes(tmp_path, cache, monkeypatch):
    path, reads = save(tmp_path / "a.bmp", GREY), []
    monkeypatch.setattr(parallel, "decode", lambda *a: reads.append(a) or decode(*a))
    before, _ = of_files(cache, [path]), of_files(cache, [path])
    assert len(reads) == 1

    # The same size and modification time, as after `cp -p`.
    stat = path.stat()
    os.utime(save(path, GREY.T.copy()), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (of_files(cache, [path]).index["digest"] != before.index["digest"]).all()


@pytest.mark.slow
def test_processes_decode_what_threads_do(table, monkeypatch):
    paths = [*sorted(map(str, table.parent.glob("images/*"))), str(table), "gone.png"]

    def found():
        return [
            str(one) if isinstance(one, Exception) else [s[0].digest for s in one.scans.values()]
            for one in parallel.decode_files(paths, Preprocessing())
        ]

    expected = found()
    monkeypatch.setattr(parallel, "FILES_A_PROCESS", 1)
    monkeypatch.setattr(parallel, "BYTES_AHEAD", 0)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)

    assert found() == expected
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert found() == expected
    assert expected[-2:] == ["not an image", "not found"]


@pytest.mark.slow
def test_no_decoding_process_outlives_a_killed_script(table, tmp_path):
    (tmp_path / "random.py").write_text("open('ran', 'w')")
    script = (
        "import joblib; joblib.cpu_count = lambda: 2\n"
        "from medlib.data.readers.parallel import decode_files, Preprocessing\n"
        f"files = decode_files([{str(table.parent / 'images/0.png')!r}] * 9999, Preprocessing())\n"
        "print(len(next(files).scans), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (file := table.with_name("script.py")).write_text(script)
    with subprocess.Popen([sys.executable, file], cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline().strip() == b"1"
        children = psutil.Process(process.pid).children()
        process.kill()
    _, alive = psutil.wait_procs(children, timeout=5)

    assert not (tmp_path / "ran").exists()
    assert len(children) >= 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
