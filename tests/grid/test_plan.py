import numpy as np
import pytest

from medlib.grid.plan import spread_cells
from tests.helpers import grid_rows, manifest_of, write_table


def trial(study, model, level, cell, amount=0):
    design = study.plan.design
    parts = study.plan.trials[model, design.amounts[amount], level, design.seeds[0], cell]
    return [part[0].selection for part in parts]


def counts(rows):
    return rows.counts.reshape(3, 2).tolist()


def test_equal_trainings_are_planned_once(make_study):
    study = make_study(seeds=[1, 2], sampling_percents=[50, 100], ood_levels=[0, 50, 100])

    # Seeds × samplings × (levels above 0 × cells × models + one pooled + two specialists).
    assert len(study.runs) == 2 * 2 * (2 * 6 * 2 + 3)


def test_sampling_comes_before_the_level_and_test_is_never_thinned(make_study, tmp_path):
    data = write_table(tmp_path / "large", grid_rows(train=80))
    study = make_study(data=data, sampling_percents=[50], ood_levels=[85])
    [pooled] = trial(study, "multi-domain", 85, 3)

    # Of 60 and 20 images, half; then round(25.5) and round(8.5) are removed.
    assert counts(pooled.train) == [[30, 30], [30, 4], [30, 30]]
    assert counts(pooled.validation) == [[10, 10], [10, 2], [10, 10]]
    assert counts(pooled.test) == [[4, 4]] * 3


def test_specialists_share_out_the_pooled_models_images(make_study):
    study = make_study(sampling_percents=[50], ood_levels=[50])
    [pooled], specialists = trial(study, "multi-domain", 50, 2), trial(study, "specialized", 50, 2)

    for split in "train", "validation", "test":
        shares = np.concatenate([getattr(one, split).indices() for one in specialists])
        assert sorted(shares) == getattr(pooled, split).indices().tolist()
    assert {one.classes for one in specialists} == {("cyst", "mass", "normal")}


def test_an_upsampled_specialist_has_the_pooled_total_in_its_own_proportions(make_study, tmp_path):
    rows = grid_rows(train=40, sizes={("cyst", "axial"): (80, 4)})
    study = make_study(
        data=write_table(tmp_path / "large", rows),
        models=["multi-domain", "specialized-upsampled"],
        sampling_percents=[20, 100],
    )
    [pooled] = trial(study, "multi-domain", 0, 0)
    axial, coronal = trial(study, "specialized-upsampled", 0, 0)

    assert len(pooled.train) == 42
    assert counts(axial.train) == [[21, 0], [10, 0], [10, 0]]
    assert counts(coronal.train) == [[0, 14]] * 3
    assert "at 100%, where these cells run out" in study.plan_notes()[-1]


def test_a_few_cells_repeat_no_class_or_domain_and_skip_empty_ones():
    rows = grid_rows(labels="abcd", domains="xyz", sizes={("a", "x"): (5, 0)})
    manifest = manifest_of(rows)
    cells = [manifest.cell_names(cell) for cell in spread_cells(manifest, 3)]

    assert [len(set(names)) for names in zip(*cells, strict=True)] == [3, 3]
    assert ("a", "x") not in cells
    assert len(spread_cells(manifest, 99)) == 11


@pytest.mark.parametrize(
    ("preset", "percents", "cells"),
    [
        ("quick", [5, 10], 3),
        ("laptop", [2, 5, 10], 10),
        ("paper", [5, 10, 25, 35, 50, 75, 100], 50),
    ],
)
def test_presets_are_sized_to_the_data(make_study, preset, percents, cells):
    study = make_study(data=None, sampling_percents=None, preset=preset)

    assert (study.percents(), len(study.held_cells())) == (percents, cells)
    assert study.manifest.name == "Built-in PolyMNIST"


def test_tiny_cells_are_sampled_at_shares_that_leave_them_images(make_study, tmp_path):
    data = write_table(tmp_path / "d", grid_rows(train=2, test=1, labels=list("abcdef")))
    study = make_study(data=data, sampling_percents=None, most_sampled_images=1)

    assert all(amount.train.any() for amount in study.plan.design.amounts)
