"""Pooled against specialised models on a class × domain grid."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import pandas as pd

from medlib.data import polymnist
from medlib.data.grid import (
    MODELS,
    POOLED,
    SPECIALIZED,
    Amount,
    Contender,
    Design,
    Plan,
    make_plan,
    sampled_amounts,
    spread_cells,
)
from medlib.data.manifest import SPLITS, Manifest
from medlib.data.pixels import PixelCache
from medlib.data.selection import rows_in_any
from medlib.data.sources import Source, open_dataset
from medlib.data.table import Columns
from medlib.errors import InputError, RunError, listing, plural, suggest
from medlib.models.backbones import find_backbone
from medlib.out import save_model_in
from medlib.report.answer import finalists
from medlib.report.grid_results import GridResults, summarise
from medlib.report.grid_scores import score_grid
from medlib.spec import ModelSpec, Recipe, Run, settings
from medlib.store import Record, best_on_validation
from medlib.studies.parameters import GridParameters
from medlib.studies.study import Study
from medlib.sweep.local import export_models

PAPER_SEEDS = [42, 73, 666, 777, 1009]
PAPER_LEVELS = [0, 25, 50, 75, 85, 95, 100]
PAPER_PERCENTS = [5, 10, 25, 35, 50, 75, 100]

# The smaller presets sample at the last few of these percentages that keep training sets small,
SCALED_PERCENTS, MOST_SCALED_IMAGES = (1, 2, 5, 10, 25, 50, 100), 1500
# and on a large grid they hold out only a few cells.
LARGEST_WHOLE_GRID = 12

Checked = TypeVar("Checked", bound=GridParameters)


def grid_presets(**changes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The usual presets, changed under `every`, `scaled` (all but paper) or a preset's name."""
    presets: dict[str, dict[str, Any]] = {
        "quick": {"seeds": PAPER_SEEDS[:1], "ood_levels": [0, 85, 100], "epochs": 10},
        "laptop": {"seeds": PAPER_SEEDS[:3], "ood_levels": [0, 85, 100]},
        "paper": {
            "seeds": PAPER_SEEDS,
            "ood_levels": PAPER_LEVELS,
            "sampling_percents": PAPER_PERCENTS,
            "cells": "all",
        },
    }
    for name, values in presets.items():
        values["models"] = [POOLED, SPECIALIZED]
        for group in "every", *(["scaled"] if name != "paper" else []), name:
            values |= changes.get(group, {})
    return presets


def resnet_step_bytes(run: Run) -> float:
    """As measured for ResNet-18."""
    return 650 * run.recipe.batch_size * run.recipe.preprocessing.input_size**2


class GridStudy(Study[Checked, GridResults]):
    results_type = GridResults
    recipe: ClassVar[Recipe] = Recipe()
    presets = grid_presets()
    scaled_cell_counts: ClassVar[dict[str, int]] = {"quick": 3, "laptop": 10}
    scaled_percent_counts: ClassVar[dict[str, int]] = {"quick": 2, "laptop": 3}
    paper_dataset: ClassVar[str] = ""
    # What a table may call its label and domain columns without saying so.
    usual_headers: ClassVar[tuple[str, str]] = "label", "domain"

    def own_dataset(self, cache: PixelCache) -> Manifest:
        """The study's dataset when no `data` is given."""
        return polymnist.built_in(cache)

    def source(self) -> Source:
        chosen = self.parameters
        columns = Columns(
            chosen.label_column, chosen.domain_column, chosen.patient_column, self.usual_headers
        )
        return Source(chosen.data, columns, domains={n: [] for n in chosen.only_domains or ()})

    def arrange(self, manifest: Manifest) -> Manifest:
        """A study's own changes to the dataset, once its splits are settled."""
        return manifest

    def amounts(self) -> list[Amount]:
        counts = self.manifest.counts
        return sampled_amounts(self.sampling_percents, counts["train"], counts["validation"])

    def contenders(self) -> dict[str, Contender]:
        return {name: MODELS[name] for name in self.parameters.models}

    def comparisons(self, models: dict[str, Contender]) -> list[tuple[str, str]]:
        """The pooled model against each specialist, and each of its variants against it."""
        others = [name for name in models if name != POOLED and POOLED in models]
        return [(name, POOLED) if models[name].pooled else (POOLED, name) for name in others]

    def training(self, amount: Amount) -> tuple[ModelSpec, list[Recipe]]:
        rates = self.parameters.learning_rates or [self.recipe.learning_rate]
        return self._stock, [self.recipe_for(self.manifest, learning_rate=rate) for rate in rates]

    @cached_property
    def _stock(self) -> ModelSpec:
        return ModelSpec((find_backbone(self.parameters.backbone),))

    def make_design(self) -> Design:
        manifest, chosen, models = self.manifest, self.parameters, self.contenders()
        return Design(
            manifest,
            models,
            self.comparisons(models),
            self.amounts(),
            chosen.ood_levels,
            self.held_cells(),
            chosen.seeds,
            pools=[tuple(range(len(manifest.domains)))],
            views=manifest.domains * len(manifest.labels),
        )

    def held_cells(self) -> list[int]:
        manifest, cells = self.manifest, self.parameters.cells
        if isinstance(cells, list):
            return sorted({self._cell_number(label, domain) for label, domain in cells})
        if cells is None and np.prod(manifest.shape) > LARGEST_WHOLE_GRID:
            return spread_cells(manifest, self.scaled_cell_counts[self.parameters.preset])
        return list(range(np.prod(manifest.shape)))

    @cached_property
    def sampling_percents(self) -> list[float]:
        if self.parameters.sampling_percents:
            return self.parameters.sampling_percents
        images = self.manifest.counts["train"].sum()
        fitting = sum(images * percent / 100 <= MOST_SCALED_IMAGES for percent in SCALED_PERCENTS)
        count = self.scaled_percent_counts[self.parameters.preset]
        return list(SCALED_PERCENTS[: max(fitting, 2)][-count:])

    @cached_property
    def manifest(self) -> Manifest:
        if self.recording:
            [(name, facts)] = self.recording.about["datasets"].items()
            return Manifest.of_counts(name, facts["labels"], facts["domains"], facts["counts"])
        cache = PixelCache(self.store, self.preprocessing)
        manifest = open_dataset(self.source(), cache, self.own_dataset)
        if not manifest.name.startswith(self.paper_dataset):
            note = f"This dataset is a stand-in: the paper ran on {self.paper_dataset}."
            manifest = manifest.with_rows(manifest.rows, note)
        if len(manifest.domains) < 2:
            raise InputError(
                f"{manifest.name} has one domain only, {manifest.domains[0]!r}. "
                "Pooling needs two or more: a domain column, or several views of volumes."
            )
        manifest = self.settle(manifest)
        if np.count_nonzero(manifest.counts["train"].sum(axis=1)) < 2:
            raise InputError(
                f"{manifest.name} is left with one class only, or none, to train on. "
                + " ".join(manifest.notes)
            )
        return self.arrange(manifest)

    @cached_property
    def plan(self) -> Plan:
        plan = make_plan(self.make_design(), self.training)
        if not plan.runs:
            cause = "too few training images" if plan.too_small else "no test image in a held cell"
            raise InputError(
                f"There is nothing to train: {cause}. See sampling_percents and cells."
            )
        return plan

    @property
    def runs(self) -> dict[str, Run]:
        return self.plan.runs

    @property
    def descriptions(self) -> dict[str, str]:
        return self.plan.descriptions

    @property
    def manifests(self) -> list[Manifest]:
        return [self.manifest]

    @property
    def title(self) -> str:
        chosen, manifest = self.parameters, self.manifest
        return (
            f"{manifest.name}, {chosen.preset} preset: {plural(len(chosen.seeds), 'seed')}, "
            f"{plural(chosen.epochs, 'epoch')}, {len(self.plan.design.held_cells)} of "
            f"{np.prod(manifest.shape)} cells held out in turn"
        )

    def plan_notes(self) -> list[str]:
        plan, manifest = self.plan, self.manifest
        design = plan.design

        def names(cells: Any) -> str:
            return listing([" / ".join(manifest.cell_names(cell)) for cell in cells], 12, "; ")

        notes = [
            f"Models: {listing(list(design.models), 20)}.",
            f"Amounts of data: {listing([str(amount) for amount in design.amounts], 7, '; ')}.",
            f"OOD levels: {listing([str(level) for level in design.ood_levels])}.",
        ]
        if len(design.held_cells) < np.prod(manifest.shape):
            notes.append(f"Held out in turn: {names(design.held_cells)}.")
            if self.parameters.cells is None:
                notes[-1] += " The preset picks well-filled cells; set cells to 'all' for all."
        if len(untested := np.flatnonzero(manifest.counts["test"] == 0)):
            notes.append(
                f"Not scored, for want of a test image: {plural(len(untested), 'cell')} "
                f"({names(untested)})."
            )
        for amount in design.amounts:
            emptied = np.flatnonzero((amount.train == 0) & (manifest.counts["train"] > 0))
            if len(emptied) and "distribution" not in amount.columns:
                notes.append(
                    f"Sampling {amount} leaves no training image, even at level 0, in "
                    f"{plural(len(emptied), 'cell')} ({names(emptied)})."
                )
        if small := sorted(
            f"{model} on {' + '.join(manifest.domains[d] for d in domains)} at {amount}"
            for model, amount, domains in plan.too_small
        ):
            notes.append(
                f"Too few images to train at some or all levels, in {plural(len(small), 'case')}: "
                f"{listing(small, 4, '; ')}. Models are compared on the cells that all can score."
            )
        if short := sorted({str(amount) for amount, _ in plan.ran_out}):
            notes.append(
                f"Upsampled specialists get fewer images than the pooled model at "
                f"{listing(short, 8, '; ')}, where these cells run out: "
                f"{names(sorted({cell for _, cell in plan.ran_out}))}."
            )
        return notes

    def _used(self, manifest: Manifest) -> np.ndarray:
        selections = (run.selection for run in self.runs.values())
        quotas = (getattr(selection, split) for selection in selections for split in SPLITS)
        return np.isin(manifest.rows.index, rows_in_any(quotas))

    def step_bytes(self, run: Run) -> float:
        return resnet_step_bytes(run)

    def design_settings(self) -> object:
        changes = {
            name: {k: settings(value) for k, value in contender.changes.items()}
            for name, contender in self.contenders().items()
        }
        scales = self.scaled_cell_counts, self.scaled_percent_counts
        return changes, scales, SCALED_PERCENTS, MOST_SCALED_IMAGES, LARGEST_WHOLE_GRID

    def _results(self, records: dict[str, Record], runs: pd.DataFrame) -> GridResults:
        scores = score_grid(self.plan, self.store, records)
        return summarise(self.title, self.plan.design, scores, runs)

    def save_model(self, folder: str | Path) -> Path:
        """Save the pooled model of the most data, level 0 and the first seed, for stock timm."""
        if not (by_seed := finalists(self.plan).get(POOLED)):
            raise InputError(f"save_model needs {POOLED!r} among models and 0 among ood_levels.")
        if not (run := best_on_validation(by_seed[0][0], self._records())):
            raise RunError("The pooled model has not been trained. Call run() first.")
        save_model_in(
            Path(folder).absolute(),
            lambda draft: export_models({draft: run}, self.store, self.devices),
        )
        return Path(folder)

    def _cell_number(self, label: str, domain: str) -> int:
        manifest = self.manifest
        for name, kind, valid in (
            (label, "label", manifest.labels),
            (domain, "domain", manifest.domains),
        ):
            if name not in valid:
                raise InputError(f"cells: there is no {kind} {name!r}. {suggest(name, valid)}")
        return manifest.labels.index(label) * len(manifest.domains) + manifest.domains.index(domain)
