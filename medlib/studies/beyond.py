"""Two studies that neither paper has, on the multi-domain paper's grid and recipe."""

from typing import Annotated, Any

from medlib.data.grid import (
    CORRECTED,
    CORRECTION,
    MATCHED,
    MODELS,
    POOLED,
    SPECIALIZED,
    Contender,
)
from medlib.data.manifest import Manifest
from medlib.data.splits import for_development
from medlib.spec import Augmentation, Correction
from medlib.studies.grid import GridStudy, grid_presets
from medlib.studies.parameters import GridParameters, Several, one_of

AUGMENTED, AUGMENTED_CORRECTED = "augmented", "augmented, corrected"
_REMEDIES: dict[str, dict[str, Any]] = {
    "smoothed, half strength": {"correction": Correction(0.5, 0.01, 0.0)},
    "smoothed": {"correction": Correction(1.0, 0.01, 0.0)},
    "unsmoothed": {"correction": Correction(1.0, 0.0, 0.0)},
    "anchored at 0.01": {"correction": Correction(1.0, 0.0, 0.01)},
    "anchored at 0.03": {"correction": Correction(1.0, 0.0, 0.03)},
    "anchor alone": {"correction": Correction(0.0, 0.0, 0.03)},
    "balanced cells": {"balanced_cells": True},
    "group DRO": {"balanced_cells": True, "group_dro": 0.1},
    AUGMENTED: {"augmentation": Augmentation()},
    AUGMENTED_CORRECTED: {"augmentation": Augmentation(), "correction": CORRECTION},
}
REMEDIES = {name: Contender(changes=changes) for name, changes in _REMEDIES.items()}


class ShortcutParameters(GridParameters):
    models: Several[Annotated[str, one_of(*MODELS, *REMEDIES)]]
    development: bool = False


class BeyondShortcut(GridStudy[ShortcutParameters]):
    """Ways to stop a pooled model from learning that a class never occurs in a domain."""

    name = "beyond_shortcut"
    parameter_type = ShortcutParameters
    presets = grid_presets(
        every={"models": [POOLED, CORRECTED]}, paper={"models": [POOLED, CORRECTED, *REMEDIES]}
    )
    scaled_percent_counts = {"quick": 1, "laptop": 1}  # noqa: RUF012

    def settle(self, manifest: Manifest) -> Manifest:
        settled = super().settle(manifest)
        return super().settle(for_development(settled)) if self.parameters.development else settled

    def contenders(self) -> dict[str, Contender]:
        return {name: (MODELS | REMEDIES)[name] for name in self.parameters.models}

    def comparisons(self, models: dict[str, Contender]) -> list[tuple[str, str]]:
        """With equal augmentation on both sides, any gain is the correction's."""
        pair = AUGMENTED_CORRECTED, AUGMENTED
        return super().comparisons(models) + [pair] * (set(pair) <= set(models))


class BeyondFairSpecialists(GridStudy[GridParameters]):
    """Specialists that take as many optimiser steps as the pooled model."""

    name = "beyond_fair_specialists"
    parameter_type = GridParameters
    presets = grid_presets(
        every={"models": [POOLED, SPECIALIZED, MATCHED]},
        scaled={"ood_levels": [0, 85], "epochs": 10},
    )
