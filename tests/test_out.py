"""`out` loses no file of the user's, and no earlier result to a failure."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import medlib
from medlib.errors import InputError, RunError
from medlib.studies import MedVTABTables, YourGrid, YourTask
from tests.helpers import grid_rows, store_predictions, striped_image, write_table


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".medlib" not in str(path))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def finish(study, **options):
    store_predictions(study, lambda run, targets: targets)
    return study.run(**options)


@pytest.fixture
def task(miniature_task, table):
    settings = miniature_task | {"data": table, "methods": ["linear"], "workers": 0}
    return lambda kind=YourTask, **changes: kind(**settings | changes)


@pytest.fixture
def earlier(task):
    """The files of a finished `your_task`."""
    (study := task()).run()
    return contents(study.out)


def test_the_input_table_is_never_overwritten(make_study, table):
    data = table.rename(table.with_name("cells.csv"))
    before = contents(data.parent)

    with pytest.raises(InputError, match=r"holds cells\.csv, which medlib did not write"):
        make_study(data=data, out=data.parent).run()
    assert contents(data.parent) == before


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("scores.csv", "scores.csv"),
        ("splits.csv", "splits.csv"),
        ("study.json", "study.json"),
        ("model", "model"),
        ("model/config.json", "model/config.json"),
        ("errors.csv/mine.txt", "errors.csv"),
    ],
)
def test_a_file_in_the_way_is_named_before_training(task, tmp_path, name, named):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("mine")

    with pytest.raises(InputError, match=f"holds {named},"):
        task().run()
    assert contents(tmp_path / "out") == {name: b"mine"}
    assert not list(tmp_path.glob("store/runs/*"))


def test_a_result_that_the_user_has_edited_is_theirs(make_study):
    finish(study := make_study())
    (study.out / "scores.csv").write_text("my notes")

    with pytest.raises(InputError, match=r"scores\.csv"):
        study.run()


def test_a_second_study_takes_the_firsts_place_and_leaves_the_users_files(task, earlier, tmp_path):
    out = tmp_path / "out"
    mine = {"inputs.csv": b"a", "model/my_run/config.json": b"b"}
    for name, content in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    results = finish(second := task(MedVTABTables, seeds=[7]))
    results.summary().save(second.out, "my_summary")
    second.run()

    assert {"errors.csv", "model/config.json"} <= earlier.keys() - contents(out).keys()
    assert contents(out).items() >= mine.items()
    assert (out / "my_summary.csv").exists()


def test_a_folder_of_the_last_release_counts_as_medlibs_own(task, earlier, tmp_path):
    out = tmp_path / "out"
    (out / ".medlib.json").unlink()
    (out / "splits.csv").unlink()
    for name in "confusion.png", "confusion.pdf", "inputs.csv", "mine.png", "mine.pdf":
        (out / name).touch()
    finish(task(MedVTABTables))

    left = contents(out).keys()
    assert {"inputs.csv", "mine.png"} <= left
    assert not {"confusion.png", "errors.csv", "model/config.json"} & left


def test_a_column_added_to_a_table_of_the_last_release_is_not_lost(task, earlier, tmp_path):
    (tmp_path / "out/.medlib.json").unlink()
    errors = tmp_path / "out/errors.csv"
    pd.read_csv(errors).assign(my_review="").to_csv(errors, index=False)

    with pytest.raises(InputError, match=r"holds errors\.csv,"):
        task().run()


def test_a_model_saved_by_hand_into_out_is_not_replaced(task, earlier, miniature_task, table):
    study = task()
    medlib.fit(table, "bias", **miniature_task | {"out": None, "workers": 0}).save(
        study.out / "model"
    )

    with pytest.raises(InputError, match=r"holds .*model/config\.json"):
        study.run()


def test_one_study_uses_a_folder_at_a_time(make_study, monkeypatch):
    first, second = make_study(), make_study(seeds=[7])
    store_predictions(second, lambda run, targets: targets)
    monkeypatch.setattr("medlib.experiment.study.run_missing", lambda *_: second.run())

    with pytest.raises(InputError, match="another study is using"):
        first.run()
    monkeypatch.undo()
    assert len(second.run().runs) == 15


def test_failed_trainings_leave_the_earlier_results_whole(task, earlier, tmp_path):
    for rates, written in ([1e30], "runs.csv"), ([0.01, 1e30], "scores.csv"):
        with pytest.raises(RunError, match="failed"):
            task(methods=["adapter"], learning_rates=rates).run()
        now = contents(tmp_path / "out")

        assert now.items() >= earlier.items()
        assert f"unfinished/{written}" in now


@pytest.mark.parametrize("writes_left", [0, 5, 13, 16])
def test_a_full_disk_leaves_the_earlier_results_whole(
    task, earlier, tmp_path, monkeypatch, writes_left
):
    (second := task(seeds=[7], out=tmp_path / "elsewhere")).run()
    left, flush = iter(range(writes_left)), os.fsync

    def fill_up(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(RunError, match=r"No space left.*earlier results are unchanged"):
        task(seeds=second.seeds).run()
    assert contents(tmp_path / "out") == earlier


def test_an_interrupted_move_is_finished_by_the_next_study(make_study, monkeypatch, tmp_path):
    finish(make_study())
    finish(make_study(seeds=[7], out=tmp_path / "expected"))
    replace = Path.replace

    def die_midway(path, target):
        if Path(target) == tmp_path / "out/scores.csv":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", die_midway)
        make_study(seeds=[7]).run()
    make_study(seeds=[7]).cost()

    assert contents(tmp_path / "out")["scores.csv"] == contents(tmp_path / "expected")["scores.csv"]
    assert json.loads((tmp_path / "out/study.json").read_text())["parameters"]["seeds"] == [7]


def test_the_earlier_model_can_be_the_backbone_of_the_next(task, earlier, tmp_path):
    model = tmp_path / "out/model"
    with pytest.raises(InputError, match="is an input of this study"):
        task(MedVTABTables, backbone=model).run()
    task(backbone=model, methods=["bias"]).run()

    assert json.loads((model / "config.json").read_text())["medlib"]["method"] == "bias"
    usual = (tmp_path / "out/scores.csv").stat().st_mode
    assert {path.stat().st_mode for path in model.iterdir()} == {usual}


def test_a_dry_run_keeps_the_splits_of_earlier_results(make_study, tmp_path):
    finish(study := make_study())
    before = contents(study.out)["splits.csv"]
    make_study(data=write_table(tmp_path / "more", grid_rows(20))).cost()

    assert contents(study.out)["splits.csv"] == before
    assert len(pd.read_csv(study.out / "planned_splits.csv")) == 6 * 24


@pytest.mark.parametrize("inside", ["results/your_task", ".", "a/results"])
def test_results_among_the_class_folders_are_never_data(task, tmp_path, inside):
    root, rng = tmp_path / "classes", np.random.default_rng(0)
    for number in range(20):
        (path := root / "ab"[number % 2] / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(striped_image(number % 2, rng)).save(path)
    first = task(data=root, out=root / inside)
    first.run()
    first.preview().save(first.out, "inputs")
    second = task(data=root, out=root / inside)

    assert second.manifests[0].notes == first.manifests[0].notes
    assert not second.run().runs.trained.any()


def test_saving_a_model_replaces_only_a_model_of_medlibs(miniature, table, tmp_path):
    study = YourGrid(
        **miniature, data=table, models=["multi-domain"], ood_levels=[0], sampling_percents=[100]
    )
    study.run()
    study.save_model(study.save_model(tmp_path / "saved"))
    (tmp_path / "saved/config.json").write_text("{}")

    with pytest.raises(InputError, match=r"holds .*config\.json"):
        study.save_model(tmp_path / "saved")
