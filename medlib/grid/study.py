"""Pooled against specialised models on a class × domain grid."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from medlib.data.manifest import SPLITS, Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers import polymnist
from medlib.data.readers.sources import Source, open_dataset
from medlib.data.readers.table import Columns
from medlib.data.selection import percent_of, rows_in_any
from medlib.digests import settings
from medlib.errors import InputError, RunError, listing, plural, suggest
from medlib.experiment.parameters import (
    PAPER_RESNET,
    Ascending,
    Count,
    Dataset,
    Percent,
    Presets,
    Several,
    Values,
    as_cells,
    as_list,
    one_of,
)
from medlib.experiment.study import Study
from medlib.grid.answer import finalists
from medlib.grid.notes import notes_on
from medlib.grid.plan import (
    CONTENDERS,
    FILLERS,
    MODELS,
    POOLED,
    RIVALS,
    SPECIALIZED,
    Amount,
    Design,
    Plan,
    make_plan,
    sampled_amounts,
    spread_cells,
)
from medlib.grid.results import GridResults, summarise
from medlib.grid.scores import score_grid
from medlib.grid.unlabelled import Supply
from medlib.handover import Handover
from medlib.models.methods import BUILT, DEPTHS, OWN, STOCK
from medlib.out import save_model_in
from medlib.recipe import CACHED_COPIES, Augmentation, Cosine, Preprocessing, Recipe
from medlib.spec import Run
from medlib.store import Record, best_on_validation
from medlib.sweep.finished import Finished
from medlib.validation.card import Card
from medlib.validation.handing import handover_of
from medlib.validation.scored import Scored

PAPER_SEEDS = [42, 73, 666, 777, 1009]
# The smaller presets sample at the last few of these percentages that keep training sets small,
SCALED_PERCENTS = 1, 2, 5, 10, 25, 50, 100
# and on a larger grid than this they hold out only a few cells.
LARGEST_WHOLE_GRID = 12
SMALL_VIT = {"backbone": "dinov2-small", "image_size": 112}
FROZEN_HEAD = SMALL_VIT | {"methods": [DEPTHS], "epochs": 8}
FROZEN_HEAD |= {"method_options": {DEPTHS: {"quarters": 2}}}
HEAD_RECIPE = {"schedule": Cosine(), "weight_decay": 0.05, "class_weights": True}
# The head standardises by running means, which take some dozens of steps to settle.
FEWEST_EPOCH_IMAGES = 1024
PAPER_GRID = {"seeds": PAPER_SEEDS, "ood_levels": [0, 25, 50, 75, 85, 95, 100], "cells": "all"}
PAPER_GRID |= {"sampling_percents": [5, 10, 25, 35, 50, 75, 100]}
GRID_PRESETS = Presets(
    every={"models": [POOLED, SPECIALIZED], "methods": [STOCK], "backbone": PAPER_RESNET},
    scaled={"ood_levels": [0, 85, 100]},
    quick={"seeds": PAPER_SEEDS[:1], "epochs": 10, "cell_count": 3, "percent_count": 2},
    laptop={"seeds": PAPER_SEEDS[:3]},
    paper=PAPER_GRID,
)


class PaperDataset(NamedTuple):
    """What a study was designed for, a table's usual headers for it, and its reader."""

    name: str = ""
    headers: tuple[str, str] = "label", "domain"
    read: Callable[[PixelCache], Manifest] = polymnist.built_in


class GridStudy(Study):
    """None sizes `sampling_percents` and `cells` to the data, by the three counts after them."""

    results_type: ClassVar[type[GridResults]] = GridResults
    recipe = Recipe()
    presets = GRID_PRESETS
    dataset: ClassVar[PaperDataset] = PaperDataset()

    data: Dataset = None
    label_column: str | None = None
    only_domains: Several[str] | None = None
    models: Several[Annotated[str, one_of(*MODELS)]]
    ood_levels: Ascending[Annotated[Percent, Field(ge=0)]]
    sampling_percents: Ascending[Annotated[Percent, Field(gt=0)]] | None = None
    cells: Annotated[Literal["all"] | list[tuple[str, str]] | None, BeforeValidator(as_cells)] = (
        None
    )
    cell_count: Count = 10
    percent_count: Count = 3
    most_sampled_images: Count = 1500

    @classmethod
    def defaults(cls, given: Values) -> Values:
        """A ViT's methods need a ViT, and more than a few of its patches."""
        values = super().defaults(given)
        if cls.is_frozen(given):
            return values | FROZEN_HEAD
        names_methods = set(map(str, np.ravel(as_list(given.get("methods", []))))) - {STOCK, OWN}
        if names_methods and values["backbone"] == PAPER_RESNET and "backbone" not in given:
            return values | SMALL_VIT
        return values

    @classmethod
    def is_frozen(cls, given: Values) -> bool:
        """Whether these parameters ask for a model that needs frozen features."""
        named = map(str, np.ravel(as_list(given.get("models", []))))
        return any(name in FILLERS | RIVALS for name in named)

    @property
    def fills_cells(self) -> bool:
        return self.is_frozen({"models": self.models})

    @property
    def preprocessing(self) -> Preprocessing:
        """A frozen backbone is shown images as they are, with no scaling by their maximum."""
        usual = super().preprocessing
        return replace(usual, scale_by_maximum=False) if self.fills_cells else usual

    @property
    def supply(self) -> Supply | None:
        return None

    def default_dataset(self, cache: PixelCache) -> Manifest:
        return self.dataset.read(cache)

    def source(self) -> Source:
        headers = self.label_column, self.domain_column, self.patient_column
        domains: dict[str, list] = {name: [] for name in self.only_domains or ()}
        return Source(
            self.data, Columns(*headers, self.path_column, self.dataset.headers), domains=domains
        )

    def amounts(self) -> list[Amount]:
        counts = self.manifest.counts
        return sampled_amounts(self.percents(), counts["train"], counts["validation"])

    def design(self) -> Design:
        manifest = self.manifest
        return Design(
            manifest,
            {name: CONTENDERS[name] for name in self.models},
            self.amounts(),
            self.ood_levels,
            self.held_cells(),
            self.seeds,
            pools=[tuple(range(len(manifest.domains)))],
            reported_in=manifest.domains * len(manifest.labels),
            supply=self.supply,
        )

    def held_cells(self) -> list[int]:
        if isinstance(self.cells, list):
            return sorted({self._cell_number(label, domain) for label, domain in self.cells})
        if self.cells is None and np.prod(self.manifest.shape) > LARGEST_WHOLE_GRID:
            return spread_cells(self.manifest, self.cell_count)
        return list(range(np.prod(self.manifest.shape)))

    def percents(self) -> list[float]:
        """Where cells are tiny, a small percentage of each rounds to nothing."""
        counts = self.manifest.counts["train"]
        usable: list[float] = [
            p for p in SCALED_PERCENTS if percent_of(counts, p).sum() >= counts.sum() * p / 400
        ]
        fitting = sum(counts.sum() * p / 100 <= self.most_sampled_images for p in usable)
        return self.sampling_percents or usable[: max(fitting, 2)][-self.percent_count :]

    @cached_property
    def manifest(self) -> Manifest:
        cache = PixelCache(self.store, self.preprocessing)
        manifest = open_dataset(self.source(), cache, self.default_dataset).of_several_classes()
        if not manifest.name.startswith(self.dataset.name):
            note = f"This dataset is a stand-in: the paper ran on {self.dataset.name}."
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
        return manifest

    @cached_property
    def plan(self) -> Plan:
        """Unless the paper's network is the only one, each variant has its own series."""
        design, trainings = self.design(), {}
        usual = DEPTHS if self.fills_cells else STOCK
        is_named = [variant.method for variant in self.variants] != [usual]
        if self.fills_cells and {v.model.method for v in self.variants} != {DEPTHS}:
            raise InputError("Cells are filled on frozen features, so leave methods unset.")
        if self.fills_cells and "augment" in self.own_code:
            raise InputError(
                "Cells are filled on cached features, so augment must be true or false."
            )
        for variant, amount in itertools.product(self.variants, design.amounts):
            changes: dict = {"augmentation": Augmentation()} if self.augment is True else {}
            if BUILT[variant.model.method].cached:
                changes["cached_copies"] = CACHED_COPIES if changes else 1
            if self.fills_cells:
                changes |= HEAD_RECIPE
                if amount.train.sum() < FEWEST_EPOCH_IMAGES:
                    changes["epoch_images"] = FEWEST_EPOCH_IMAGES
            amount = (
                amount.for_method(variant.method, variant is self.variants[0])
                if is_named
                else amount
            )
            trainings[amount] = variant.model, self.recipes(variant, self.manifest, 1, **changes)
        plan = make_plan(replace(design, amounts=list(trainings)), trainings)
        if not plan.runs:
            held = listing(
                [" / ".join(self.manifest.cell_names(c)) for c in design.held_cells], 5, "; "
            )
            cause = "too few training images" if plan.too_small else f"no test image in {held}"
            raise InputError(
                f"There is nothing to train: {cause}. See sampling_percents and cells."
            )
        return plan

    @property
    def runs(self) -> dict[str, Run]:
        return self.plan.runs

    @property
    def manifests(self) -> list[Manifest]:
        return [self.manifest]

    @property
    def title(self) -> str:
        manifest, use = self.manifest, "held out in turn" if any(self.ood_levels) else "scored"
        return (
            f"{manifest.name}, {self.preset} preset: {plural(len(self.seeds), 'seed')}, "
            f"{plural(self.epochs, 'epoch')}, {len(self.plan.design.held_cells)} of "
            f"{np.prod(manifest.shape)} cells {use}"
        )

    def plan_notes(self) -> list[str]:
        return notes_on(self.plan, picks_cells=self.cells is None) + self.families.vits.notes()

    def used(self, manifest: Manifest) -> np.ndarray:
        selections = (run.selection for run in self.runs.values())
        quotas = (getattr(selection, split) for selection in selections for split in SPLITS)
        return np.isin(manifest.rows.index, rows_in_any(quotas))

    def design_settings(self) -> object:
        changes = [CONTENDERS[name].changes.items() for name in self.models]
        changes += [HEAD_RECIPE.items()] if self.fills_cells else []
        return (
            [{k: settings(v) for k, v in some} for some in changes],
            SCALED_PERCENTS,
            LARGEST_WHOLE_GRID,
        )

    def score(self, records: dict[str, Record], runs: pd.DataFrame) -> GridResults:
        scores = score_grid(self.plan, self.store, records)
        return summarise(self.title, self.plan.design, scores, runs)

    def save_model(self, folder: str | Path) -> Path:
        """Save the pooled model of the most data, level 0 and the first seed, for stock timm."""
        if not (by_seed := next(iter(finalists(self.plan).values())).get(POOLED)):
            raise InputError(f"save_model needs {POOLED!r} among models and 0 among ood_levels.")
        if not (run := best_on_validation(by_seed[0][0], self.records())):
            raise RunError("The pooled model has not been trained. Call run() first.")
        save_model_in(Path(folder).absolute(), lambda draft: self.write_model(run, draft))
        return Path(folder)

    def write_model(self, run: Run, folder: Path) -> None:
        Finished([run], self.store, self.devices).save(folder, self.handover(run))

    def handover(self, run: Run) -> Handover:
        manifest, rows = self.manifest, run.selection.test.indices()
        scored = manifest.scored(rows)
        logits = self.store.logits(run.key)[rows.searchsorted(scored)]
        facts = {"assumes_even_classes": run.recipe.balanced_cells or run.recipe.class_weights}
        tested = Scored.of(f"{manifest.name}, test split", manifest, scored, logits, **facts)
        handover = handover_of(Card(manifest, [run], [self.records()[run.key]], tested))
        if not run.recipe.filling:
            return handover
        return replace(handover, domains=manifest.domains, domain_header=self.domain_column or "")

    def _cell_number(self, label: str, domain: str) -> int:
        manifest = self.manifest
        for name, kind, valid in (
            (label, "label", manifest.labels),
            (domain, "domain", manifest.domains),
        ):
            if name not in valid:
                raise InputError(f"cells: there is no {kind} {name!r}. {suggest(name, valid)}")
        return manifest.labels.index(label) * len(manifest.domains) + manifest.domains.index(domain)
