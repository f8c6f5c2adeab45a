"""A model in the hand: it is fitted or loaded, and then predicts, is scored, and is saved."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.data.manifest import Manifest
from medlib.data.readers.spreadsheet import cells_of, column
from medlib.dataset import Data, Dataset
from medlib.errors import InputError, listing
from medlib.models import saved
from medlib.out import save_model_in
from medlib.predict import best_device, logits_of, predict_with
from medlib.report.results import Notes, Shown
from medlib.report.scorer import Scorer
from medlib.studies import YourTask
from medlib.sweep.local import export_jobs
from medlib.tasks.answer import answer
from medlib.train.loop import restore
from medlib.workers import kept_warm


class Model(Shown):
    """`network` is the torch module, from images in [0, 1] to logits of `classes`."""

    def __init__(self, model: saved.SavedModel, notes: Iterable[Notes] = ()) -> None:
        self._saved, self._notes = model, notes
        self.network, self.classes = model.classifier, model.classes

    def predict(self, images: Dataset | Data | Iterable[str | Path]) -> pd.DataFrame:
        """Of files, folders or the `path` column of some rows: each class's probability."""
        images = images.rows if isinstance(images, Dataset) else images
        if isinstance(images, pd.DataFrame):
            images = column(cells_of(images), "path", Path("The DataFrame")).tolist()
        return predict_with(self._saved, images)

    def evaluate(self, data: Dataset | Data, **parameters: Any) -> dict[str, Any]:
        """Each metric with its 95% `_interval`, on a dataset's test split or on all of a table."""
        given = data.parameters if isinstance(data, Dataset) else {"data": data}
        study = YourTask(**given | parameters)
        manifest = study.open(study.data[0] if study.data else None, self._saved.preprocessing)
        if isinstance(data, Dataset):
            data.check(manifest := study.settle(manifest))
            manifest = manifest.with_rows(manifest.rows[manifest.rows.split == "test"])
        rows = manifest.scored(np.arange(len(manifest.rows)))
        targets, pixels = self._targets(manifest)[rows], np.load(manifest.pixels, mmap_mode="r")
        logits = logits_of(self._saved, (pixels[at] for at in manifest.rows.position))
        if manifest.volumes is not None:
            logits = metrics.by_volume(logits, manifest.volumes)[rows]
        scorer = Scorer.of(targets, manifest.units[rows], len(self.classes))
        scores: dict[str, Any] = {"images": len(rows)}
        for name in metrics.METRICS:
            _, low, high = scorer.score(name, [logits]).estimate()
            scores[name] = metrics.score(name, logits, targets)
            scores[f"{name}_interval"] = float(low), float(high)
        return scores

    def save(self, folder: str | Path) -> Path:
        """Whole, for `load_model` and `medlib predict`. It replaces only an earlier model."""
        save_model_in(Path(folder).expanduser(), partial(saved.write_model, self._saved))
        return Path(folder)

    def parts(self) -> list[Notes]:
        model = self._saved
        members = model.members or [model]
        network = " + ".join(" on ".join([m.method, *m.backbone_names[:1]]) for m in members)
        side = model.preprocessing.input_size
        return [
            Notes(f"A model of {listing(self.classes)}: {network}, at {side} px."),
            *self._notes,
        ]

    def _targets(self, manifest: Manifest) -> np.ndarray:
        """In the model's own order of classes, of which a table may have only some."""
        manifest = replace(manifest, multi_label=manifest.multi_label or self._saved.multi_label)
        if unknown := [name for name in manifest.classes if name not in self.classes]:
            raise InputError(
                f"The model knows {listing(self.classes)}, and not {listing(unknown)}."
            )
        places = np.array([self.classes.index(name) for name in manifest.classes])
        if not manifest.multi_label:
            return places[manifest.targets]
        if not self._saved.multi_label:
            raise InputError(
                f"{manifest.name} has several labels an image, and the model gives one."
            )
        targets = np.zeros((len(manifest.rows), len(self.classes)), np.int8)
        targets[:, places] = manifest.targets
        return targets


def load_model(folder: str | Path, network: Callable | None = None) -> Model:
    """A model with a `network` of your own needs that function again: a folder holds no code."""
    return Model(saved.load_model(Path(folder).expanduser(), best_device(), network))


class _Fit(YourTask):
    beside_built_in = False


@kept_warm()
def fit(data: Dataset | Data, method: str | None = None, **parameters: Any) -> Model:
    """The best model that a search finds. It takes `your_task`'s parameters.

    One `method`, or a `network` of your own, trains on all the images unless you cap them.
    """
    given = (data.parameters if isinstance(data, Dataset) else {"data": data}) | parameters
    if sum(one is not None for one in (method, given.get("methods"), given.get("network"))) > 1:
        raise InputError("Give fit one of method, methods and network. YourTask compares them.")
    if method or given.get("network"):
        given = {"max_train_images": "all"} | given | {"methods": [method or "own"]}
    study = _Fit(**given)
    if isinstance(data, Dataset):
        data.check(study.manifests[0])
    results = study.run() if given.get("out") else study.train()
    results.raise_failures()
    best = results.best()
    jobs = export_jobs(best.runs, study.store, study.devices)
    return Model(
        restore(best_device(study.device), best.blend, *jobs), [*filter(None, [answer(results)])]
    )
