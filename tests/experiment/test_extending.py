"""The architecture page's study and method, as it prints them."""

import sys

import medlib
from book.manual import few_shot, norms
from medlib.grid import curves, figures
from medlib.models.methods import BUILT, Method
from tests.helpers import store_predictions


def test_a_declaration_is_a_whole_study(miniature, table):
    study = few_shot.FewShot(**miniature, data=table, shots="2, 4")
    store_predictions(study, lambda run, targets: targets)
    results = study.run()

    assert results.runs.train_images.max() == 6 * 4
    assert results.scores.groupby("shots").ood_accuracy.mean().to_dict() == {2: 1, 4: 1}
    assert curves.accuracy_by_amount(results) and figures.held_out_recall(results)


def test_a_file_and_a_line_are_a_whole_method(miniature_task, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "medlib.models.methods.norms", norms)
    # The names that parameters accept were read at import, so it borrows one.
    monkeypatch.setitem(BUILT, "bias", Method("norms:Norms", (1e-3, 3e-3), in_place=True))
    model = medlib.fit(table, "bias", **miniature_task | {"workers": 0})

    trained = {name for name, weight in model.network.named_parameters() if weight.requires_grad}
    assert all("norm" in name or name.startswith("head") for name in trained)
    assert len(trained) == 2 * (2 * 3 + 1) + 2
