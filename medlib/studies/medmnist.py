"""The multi-domain paper's two studies of organs seen from three views."""

from typing import TypeVar

import numpy as np

from medlib.data import medmnist
from medlib.data.grid import Amount, sampled_amounts
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.studies.grid import GridStudy, grid_presets
from medlib.studies.parameters import Count, GridParameters

Checked = TypeVar("Checked", bound=GridParameters)


class OrganStudy(GridStudy[Checked]):
    paper_dataset = medmnist.ORGANS_NAME
    usual_headers = "organ", "view"

    def own_dataset(self, cache: PixelCache) -> Manifest:
        return medmnist.read_organs(None, cache)


class MedMNISTViews(OrganStudy[GridParameters]):
    """Figures 7, 8 and B.1 to B.4."""

    name = "medmnist_views"
    parameter_type = GridParameters


class ResamplingParameters(GridParameters):
    """None means the paper's 600 and 95, or on a smaller dataset its smallest cell."""

    train_per_cell: Count | None = None
    validation_per_cell: Count | None = None


class MedMNISTResampling(OrganStudy[ResamplingParameters]):
    """Figure 9: the published distribution beside one with equally many images in each cell."""

    name = "medmnist_resampling"
    parameter_type = ResamplingParameters
    presets = grid_presets(every={"ood_levels": [0], "cells": "all"})

    def amounts(self) -> list[Amount]:
        train, validation = self.manifest.counts["train"], self.manifest.counts["validation"]
        uniform = (
            _capped(train, self.parameters.train_per_cell, 600),
            _capped(validation, self.parameters.validation_per_cell, 95),
        )
        return [
            *sampled_amounts(self.sampling_percents, train, validation, "original"),
            *sampled_amounts(self.sampling_percents, *uniform, "uniform"),
        ]


def _capped(counts: np.ndarray, chosen: int | None, paper: int) -> np.ndarray:
    # The paper's caps were its smallest cells. On a small dataset they would cap nothing, so its
    # own smallest cell stands in, not counting cells that are nearly empty.
    filled = counts[counts > 0]
    smallest = filled[filled >= np.median(filled) / 4].min(initial=paper) if len(filled) else paper
    return np.minimum(counts, chosen or (paper if smallest > 0.9 * paper else smallest))
