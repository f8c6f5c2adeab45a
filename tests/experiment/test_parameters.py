import pytest

from medlib.errors import InputError
from medlib.studies import STUDIES
from tests.helpers import grid_rows, write_table


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("dry_run", "false", False),
        ("dry_run", "true", True),
        ("seeds", "[2, 1, 2]", [1, 2]),
        ("seeds", "1,2", [1, 2]),
        ("seeds", 7, [7]),
        ("learning_rates", ["1e-4"], [1e-4]),
        ("models", "specialized", ["specialized"]),
        ("ood_levels", [100.0, 12.5], [12.5, 100]),
        ("cells", "[[007, no]]", [("007", "no")]),
        ("cells", [[3, "m0"]], [("3", "m0")]),
        ("label_column", 2020, "2020"),
    ],
)
def test_values_mean_what_was_typed(make_study, name, given, meant):
    assert getattr(make_study(**{name: given}), name) == meant


@pytest.mark.parametrize("name", STUDIES)
def test_a_preset_changes_the_scale_but_not_the_kind_of_model(name):
    scales = vars(STUDIES[name].presets).values()

    assert len({tuple(values["methods"]) for values in scales}) == 1
    assert len({"resnet" in str(values["backbone"]) for values in scales}) == 1


def test_a_preset_fills_in_only_what_is_unset(make_study):
    chosen = make_study(preset="paper", seeds=[1], epochs=None, ood_levels=None)

    assert (chosen.seeds, chosen.epochs, len(chosen.ood_levels)) == ([1], 25, 7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sedes": [1]}, "sedes: there is no such parameter. Did you mean 'seeds'"),
        ({"epoch": None}, "Did you mean 'epochs'"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
        ({"models": ["specialised"]}, "Did you mean 'specialized'"),
        ({"leaks": "ignore"}, "Choose from drop, keep"),
        ({"ood_levels": [101]}, "ood_levels: 101 .* less than or equal to 100"),
        ({"sampling_percents": [0]}, "sampling_percents: 0 .* greater than 0"),
        ({"epochs": True}, "epochs: True is not valid"),
        ({"epochs": 2.5}, "epochs: 2.5 is not valid"),
        ({"seeds": []}, "seeds: .* at least 1 item"),
        ({"seeds": "[1"}, "Expected a list"),
        ({"device": "gpu"}, "device: 'gpu' is not valid"),
        ({"cells": ["cyst", "axial"]}, r"\[\[label, domain\]\]"),
        ({"cells": [["cyst", "axal"]]}, "no domain 'axal'. Did you mean 'axial'"),
        ({"data": "nowhere.csv"}, "no file or folder .*nowhere.csv"),
        ({"data": None, "domain_column": "view"}, "need a table as data"),
        ({"backbone": "no/such/folder"}, "no folder no/such/folder"),
        ({"sampling_percents": [1]}, "nothing to train: too few training images"),
        ({"dry_run": True}, "nothing is trained"),
    ],
)
def test_bad_input_stops_before_training(make_study, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        make_study(**changes).run()
    assert not list(tmp_path.glob("store/runs/*"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"domains": ["axial"]}, "one domain only, 'axial'"),
        ({"labels": ["cyst"]}, "one class only, 'cyst'"),
    ],
)
def test_one_domain_or_one_class_is_refused(make_study, tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        make_study(data=write_table(tmp_path / "d", grid_rows(**rows))).run()
