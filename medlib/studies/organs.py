"""The multi-domain paper's studies of organs, across views and across modalities."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from medlib.book.replay import Chapter
from medlib.data.readers import imageclef, medmnist
from medlib.data.readers.sources import Source
from medlib.experiment.parameters import Count, as_list
from medlib.grid.plan import Amount, sampled_amounts
from medlib.grid.study import GRID_PRESETS, GridStudy, PaperDataset
from medlib.recipe import Preprocessing, Recipe

ORGANS = PaperDataset(medmnist.ORGANS_NAME, ("organ", "view"), partial(medmnist.read_organs, None))


class MedMNISTViews(Chapter, GridStudy):
    """Figures 7, 8 and B.1 to B.4."""

    name = "medmnist_views"
    dataset = ORGANS


class MedMNISTResampling(Chapter, GridStudy):
    """Figure 9: the published distribution beside one with equally many images in each cell."""

    name = "medmnist_resampling"
    dataset = ORGANS
    presets = GRID_PRESETS.changed(every={"ood_levels": [0], "cells": "all"})

    # None means the paper's 600 and 95, or on a smaller dataset its smallest cell.
    train_per_cell: Count | None = None
    validation_per_cell: Count | None = None

    def amounts(self) -> list[Amount]:
        train, validation = self.manifest.counts["train"], self.manifest.counts["validation"]
        uniform = (
            _capped(train, self.train_per_cell, 600),
            _capped(validation, self.validation_per_cell, 95),
        )
        return [
            *sampled_amounts(self.percents(), train, validation, "original"),
            *sampled_amounts(self.percents(), *uniform, "uniform"),
        ]


def _capped(counts: np.ndarray, chosen: int | None, paper: int) -> np.ndarray:
    # The paper's caps were its smallest cells. On a small dataset they would cap nothing, so its
    # own smallest cell stands in, not counting cells that are nearly empty.
    filled = counts[counts > 0]
    smallest = filled[filled >= np.median(filled) / 4].min(initial=paper) if len(filled) else paper
    return np.minimum(counts, chosen or (paper if smallest > 0.9 * paper else smallest))


def _as_concepts(value: Any) -> Any:
    """A list of names, or a mapping from each name to its concept IDs."""
    value = as_list(value)
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict):
        return {name: as_list(cuis) for name, cuis in value.items()}
    return {str(name): [] for name in value} if isinstance(value, list | tuple) else value


Concepts = Annotated[dict[str, list[str]], BeforeValidator(_as_concepts)]


class ImageCLEF(Chapter, GridStudy):
    """Figures 10, 11 and C.1."""

    name = "imageclef"
    dataset = PaperDataset("ImageCLEFmedical", ("organ", "modality"), imageclef.ask_for_it)
    recipe = Recipe(
        Preprocessing(224, "crop", scale_by_maximum=False),
        shift_fraction=0.1,
        learning_rate=5e-4,
        weight_decay=1e-5,
    )
    presets = GRID_PRESETS.changed(scaled={"image_size": 32, "epochs": 10})

    organs: Concepts | None = None
    modalities: Concepts | None = None

    def source(self) -> Source:
        usual = super().source()
        domains = self.modalities or usual.domains
        return replace(usual, labels=self.organs, domains=domains, advice=imageclef.HOW_TO_GET)
