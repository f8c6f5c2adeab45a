"""The multi-domain paper's grid with Med-VTAB's models."""

from dataclasses import replace
from functools import cached_property

from medlib.data.grid import Amount
from medlib.models.methods import METHODS
from medlib.spec import ModelSpec, Recipe, Run
from medlib.studies.adaptation import PAPER_BACKBONE, AdaptationStudy
from medlib.studies.grid import GridStudy, grid_presets
from medlib.studies.parameters import GridParameters, MethodChoice, VitChoice
from medlib.studies.vits import Vits

_SMALL = {"backbone": "dinov2-small", "image_size": 112}
_WHOLE_GRID = grid_presets()["paper"]


class FoundationParameters(MethodChoice, VitChoice, GridParameters):
    pass


class BeyondFoundation(GridStudy[FoundationParameters]):
    """Each method is a series. Nothing is augmented, so a linear head caches one view."""

    name = "beyond_foundation"
    parameter_type = FoundationParameters
    recipe = replace(AdaptationStudy.recipe, epochs=20, validation_metric="balanced_accuracy")
    presets = grid_presets(
        every={"methods": ["linear"]},
        quick=_SMALL,
        laptop=_WHOLE_GRID | _SMALL,
        paper={"backbone": PAPER_BACKBONE},
    )

    @cached_property
    def vits(self) -> Vits:
        return Vits(self.store, self.parameters.image_size, self.parameters.side_backbone)

    def amounts(self) -> list[Amount]:
        sampled = super().amounts()
        return [
            replace(amount, series=method, columns={"method": method} | amount.columns)
            for method in self.parameters.methods
            for amount in sampled
        ]

    def training(self, amount: Amount) -> tuple[ModelSpec, list[Recipe]]:
        chosen, method = self.parameters, amount.series
        experts, options = chosen.experts(method, chosen.backbone), chosen.method_options
        views = 1 if METHODS[method].cached else None
        return self.vits.model(method, experts, options.get(method, {})), [
            self.recipe_for(self.manifest, learning_rate=rate, cached_views=views)
            for rate in chosen.learning_rates or METHODS[method].rates[:1]
        ]

    def design_settings(self) -> object:
        methods = [
            (METHODS[m].rates[0], METHODS[m].defaults(), METHODS[m].version)
            for m in self.parameters.methods
        ]
        return super().design_settings(), methods

    def plan_notes(self) -> list[str]:
        return super().plan_notes() + self.vits.notes()

    def step_bytes(self, run: Run) -> float:
        return self.vits.step_bytes(run)
