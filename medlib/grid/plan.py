"""The multi-domain paper's experiment (sections 2.3 and 2.4), from its coordinates to runs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from medlib.data.manifest import Manifest
from medlib.data.selection import Quota, Shuffle, percent_of
from medlib.examples import Selection
from medlib.grid.unlabelled import Supply
from medlib.models.methods import FILLED
from medlib.recipe import SMALLEST_BATCH, Augmentation, Correction, Filling, Recipe, SelfTraining
from medlib.spec import Candidates, ModelSpec, Run

POOLED, SPECIALIZED, UPSAMPLED = "multi-domain", "specialized", "specialized-upsampled"
MATCHED, CORRECTED = "specialized-matched", "multi-domain-corrected"
ADDITIVE, UNLABELLED = "multi-domain-additive", "multi-domain-unlabelled"
BALANCED, SAMPLED = "balanced cells", "sampled"

Domains = tuple[int, ...]


@dataclass(frozen=True)
class Contender:
    """A way to train on the grid. `changes` are made to the study's recipe.

    An `upsampled` specialist gets as many images as the pooled model, and a `matched` one takes as
    many steps on the images that it has. At any level, the held cell keeps `labels` of its images.
    """

    pooled: bool = True
    upsampled: bool = False
    matched: bool = False
    changes: Mapping[str, Any] = field(default_factory=dict)
    reads_unlabelled: bool = False
    labels: int = 0

    def network(self, model: ModelSpec, domain_count: int) -> ModelSpec:
        if not (filling := self.changes.get("filling")):
            return model
        sizes = ("axes", filling.axes), ("domains", domain_count)
        return replace(model, method=FILLED, options=sizes + model.options)


CORRECTION = Correction(strength=1.0, smoothing=0.0, anchor=0.01)
MODELS = {
    POOLED: Contender(),
    SPECIALIZED: Contender(pooled=False),
    UPSAMPLED: Contender(pooled=False, upsampled=True),
    MATCHED: Contender(pooled=False, matched=True),
    CORRECTED: Contender(changes={"correction": CORRECTION}),
}
AUGMENTED, AUGMENTED_CORRECTED = "augmented", "augmented, corrected"
REMEDIES = {
    "smoothed, half strength": Contender(changes={"correction": Correction(0.5, 0.01, 0.0)}),
    "smoothed": Contender(changes={"correction": Correction(1.0, 0.01, 0.0)}),
    "unsmoothed": Contender(changes={"correction": Correction(1.0, 0.0, 0.0)}),
    "anchored at 0.01": Contender(changes={"correction": Correction(1.0, 0.0, 0.01)}),
    "anchored at 0.03": Contender(changes={"correction": Correction(1.0, 0.0, 0.03)}),
    "anchor alone": Contender(changes={"correction": Correction(0.0, 0.0, 0.03)}),
    BALANCED: Contender(changes={"balanced_cells": True}),
    "group DRO": Contender(changes={"balanced_cells": True, "group_dro": 0.1}),
    AUGMENTED: Contender(changes={"augmentation": Augmentation()}),
    AUGMENTED_CORRECTED: Contender(
        changes={"augmentation": Augmentation(), "correction": CORRECTION}
    ),
}
# These take a head on frozen features.
FILLERS = {
    ADDITIVE: Contender(changes={"filling": Filling()}),
    UNLABELLED: Contender(changes={"filling": Filling()}, reads_unlabelled=True),
}
# Each rival has the settings that served it best on the same development splits. Three rounds of
# self-training did better than one on BRISC, and worse on HAM10000 and on average.
LONG_SELF_TRAINING = "self-training, 3 rounds"
RIVALS = {
    name: Contender(changes={"correction": CORRECTION} | changes, reads_unlabelled=True)
    for name, changes in (
        ("self-training", {"self_training": SelfTraining(confidence=0.0, rounds=1)}),
        (LONG_SELF_TRAINING, {"self_training": SelfTraining(confidence=0.0, rounds=3)}),
        ("centred domains", {"centred": True}),
    )
}
LABELLED = {f"{n} labels": replace(REMEDIES[BALANCED], labels=n) for n in (3, 10, 30, 100)}
CONTENDERS = MODELS | REMEDIES | FILLERS | RIVALS | LABELLED


@dataclass(frozen=True, eq=False)
class Amount:
    """How many images each cell trains and validates on, both (classes, domains).

    It is the point `x` on the curve named `series`. `columns` name it in `scores.csv`.
    """

    series: str
    x: float
    x_label: str
    columns: dict[str, object]
    train: np.ndarray
    validation: np.ndarray
    # How much of the held-out cell the unlabelled images keep, where that can be arranged.
    unlabelled_percent: float = 100

    def for_method(self, method: str, is_first: bool) -> Amount:
        """In that method's own series. The first method keeps a distribution's name."""
        series = self.series if is_first else f"{self.series}, {method}"
        series = method if self.series == SAMPLED else series
        return replace(self, series=series, columns={"method": method} | self.columns)

    def __str__(self) -> str:
        return name_of(self.columns, " ")


def name_of(columns: Mapping[str, object], separator: str) -> str:
    forms = {"sampling_percent": "{}%", "unlabelled_percent": "{}% of the class unlabelled"}
    return separator.join(forms.get(name, "{}").format(value) for name, value in columns.items())


def sampled_amounts(
    percents: Sequence[float],
    train: np.ndarray,
    validation: np.ndarray,
    distribution: str | None = None,
) -> list[Amount]:
    named: dict[str, object] = {"distribution": distribution} if distribution else {}
    return [
        Amount(
            distribution or SAMPLED,
            percent,
            "Training data sampled (%)",
            named | {"sampling_percent": percent},
            percent_of(train, percent),
            percent_of(validation, percent),
        )
        for percent in sorted(percents)
    ]


@dataclass(frozen=True, eq=False)
class Design:
    """`pools` are the domains that each pooled model joins; usually one pool has them all.

    `reported_in` names, for each cell, the group that it is also reported in; usually its domain.
    """

    manifest: Manifest
    models: Mapping[str, Contender]
    amounts: Sequence[Amount]
    ood_levels: Sequence[float]
    held_cells: Sequence[int]
    seeds: Sequence[int]
    pools: Sequence[Domains]
    reported_in: Sequence[str]
    supply: Supply | None = None

    @property
    def comparisons(self) -> list[tuple[str, str]]:
        """The pooled model less each specialist, and each of its variants less the pooled model."""
        others = [name for name in self.models if name != POOLED and POOLED in self.models]
        pairs = [(name, POOLED) if self.models[name].pooled else (POOLED, name) for name in others]
        # With equal augmentation on both sides, any gain is the correction's.
        if {AUGMENTED, AUGMENTED_CORRECTED} <= set(self.models):
            pairs.append((AUGMENTED_CORRECTED, AUGMENTED))
        if UNLABELLED in self.models:
            rivals = BALANCED, CORRECTED, *RIVALS, ADDITIVE
            pairs += [(UNLABELLED, name) for name in rivals if name in self.models]
        return pairs


@dataclass
class Plan:
    """`trials[model, amount, level, seed, held cell]` lists the models that share out the grid.

    The held cell's domain is trained at the trial's level, and other domains come from level 0.
    A domain that is too small to train is absent; a held cell with no test image has no models.
    """

    design: Design
    trials: dict[tuple[str, Amount, float, int, int], list[Candidates]] = field(
        default_factory=dict
    )
    runs: dict[str, Run] = field(default_factory=dict)
    too_small: set[tuple[str, Amount, Domains]] = field(default_factory=set)
    ran_out: set[tuple[Amount, int]] = field(default_factory=set)


def make_plan(design: Design, trainings: Mapping[Amount, tuple[ModelSpec, list[Recipe]]]) -> Plan:
    """`trainings` have each amount's network, and a recipe for each learning rate."""
    manifest, plan = design.manifest, Plan(design)
    tested = manifest.counts["test"]

    @cache
    def shuffle(split: str, seed: int) -> Shuffle:
        labelled = design.supply.labelled(seed) if design.supply else None
        return Shuffle(manifest, split, seed, labelled)

    @cache
    def test_rows(domains: Domains) -> Quota:
        return shuffle("test", 0).take(_only(tested, domains))

    @cache
    def level_zero(name: str, amount: Amount, split: str, domains: Domains) -> np.ndarray:
        available = manifest.counts[split]
        everywhere = np.minimum(getattr(amount, split), available)
        quota = _only(everywhere, domains)
        if design.models[name].upsampled and quota.any():
            quota = np.round(quota * everywhere.sum() / quota.sum())
            if split == "train":
                plan.ran_out.update((amount, int(c)) for c in np.flatnonzero(quota > available))
        return np.minimum(quota, available).astype(np.int64)

    @cache
    def candidates(
        name: str, amount: Amount, seed: int, domains: Domains, level: float = 0, cell: int = 0
    ) -> Candidates:
        contender = design.models[name]

        def rows(split: str, scope: Domains = domains) -> Quota:
            source = shuffle(split, seed)
            quota = np.minimum(level_zero(name, amount, split, scope), source.counts).flatten()
            kept = min(quota[cell], contender.labels) if split == "train" else 0
            quota[cell] = max(quota[cell] - percent_of(quota[cell], level), kept)
            return source.take(quota.reshape(manifest.shape))

        chosen = Selection(manifest.classes, rows("train"), rows("validation"), test_rows(domains))
        if contender.reads_unlabelled and design.supply:
            thinned = cell if level else None
            pool = design.supply.unlabelled(seed, thinned, amount.unlabelled_percent)
            chosen = replace(chosen, unlabelled=pool)
        if not len(chosen.test):
            return ()
        if len(chosen.train) < SMALLEST_BATCH:
            plan.too_small.add((name, amount, domains))
            return ()
        where = f" on {manifest.domains[domains[0]]}" if len(domains) == 1 else ""
        held = f" of {' / '.join(manifest.cell_names(cell))}" if level else ""
        (model, recipes), changes = trainings[amount], dict(contender.changes)
        model = contender.network(model, len(manifest.domains))
        if changes.keys() & {"balanced_cells", "correction"}:
            changes["class_weights"] = False  # or rare classes would be favoured twice
        if contender.matched:
            changes["epoch_images"] = len(rows("train", tuple(range(len(manifest.domains)))))
        about = f"{name}{where}, {amount}, level {level}{held}, seed {seed}"
        runs = (Run(chosen, model, replace(recipe, **changes), seed, about) for recipe in recipes)
        return tuple(plan.runs.setdefault(run.key, run) for run in runs)

    alone = [(domain,) for domain in range(len(manifest.domains))]
    for name, amount, level, seed, cell in itertools.product(
        design.models, design.amounts, design.ood_levels, design.seeds, design.held_cells
    ):
        scopes = (
            (design.pools if design.models[name].pooled else alone) if tested.flat[cell] else []
        )
        parts = [
            candidates(name, amount, seed, domains, level, cell)
            if level and cell % len(alone) in domains
            else candidates(name, amount, seed, domains)
            for domains in scopes
        ]
        plan.trials[name, amount, level, seed, cell] = [part for part in parts if part]
    return plan


def spread_cells(manifest: Manifest, count: int) -> list[int]:
    """Well-filled cells that repeat a class or a domain as little as possible."""
    size = np.minimum(manifest.counts["train"], manifest.counts["test"])
    label_uses, domain_uses = (np.zeros(length) for length in manifest.shape)
    cells = []
    for _ in range(min(count, int((size > 0).sum()))):
        uses = np.where(size > 0, label_uses[:, None] + domain_uses, np.inf)
        cell = int(np.lexsort((-size.ravel(), uses.ravel()))[0])
        label, domain = divmod(cell, len(domain_uses))
        label_uses[label] += 1
        domain_uses[domain] += 1
        size[label, domain] = 0
        cells.append(cell)
    return sorted(cells)


def _only(counts: np.ndarray, domains: Domains) -> np.ndarray:
    return counts * np.isin(np.arange(counts.shape[1]), domains)
