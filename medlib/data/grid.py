"""The multi-domain paper's experiment (sections 2.3 and 2.4), from its coordinates to runs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from medlib.data.manifest import Manifest
from medlib.data.selection import Quota, Shuffle, percent_of
from medlib.spec import SMALLEST_BATCH, Candidates, ModelSpec, Recipe, Run, Selection

POOLED, SPECIALIZED, UPSAMPLED = "multi-domain", "specialized", "specialized-upsampled"
MODELS = (POOLED, SPECIALIZED, UPSAMPLED)

Domains = tuple[int, ...]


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

    def __str__(self) -> str:
        name, percent = self.columns.get("distribution", ""), self.columns["sampling_percent"]
        return f"{name} {percent}%".strip() if percent == self.x else str(name)


def sampled_amounts(
    percents: Sequence[float],
    train: np.ndarray,
    validation: np.ndarray,
    distribution: str | None = None,
) -> list[Amount]:
    named: dict[str, object] = {"distribution": distribution} if distribution else {}
    return [
        Amount(
            distribution or "sampled",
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

    `views` names, for each cell, the group that it is also reported in; usually its domain.
    """

    manifest: Manifest
    models: Sequence[str]
    amounts: Sequence[Amount]
    ood_levels: Sequence[float]
    held_cells: Sequence[int]
    seeds: Sequence[int]
    pools: Sequence[Domains]
    views: Sequence[str]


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
    descriptions: dict[str, str] = field(default_factory=dict)
    too_small: set[tuple[str, Amount, Domains]] = field(default_factory=set)
    ran_out: set[tuple[Amount, int]] = field(default_factory=set)


def make_plan(design: Design, model: ModelSpec, recipes: Sequence[Recipe]) -> Plan:
    manifest, plan = design.manifest, Plan(design)
    tested = manifest.counts["test"]

    @cache
    def shuffle(split: str, seed: int) -> Shuffle:
        return Shuffle(manifest, split, seed)

    @cache
    def test_rows(domains: Domains) -> Quota:
        return shuffle("test", 0).take(_only(tested, domains))

    @cache
    def level_zero(name: str, amount: Amount, split: str, domains: Domains) -> np.ndarray:
        available = manifest.counts[split]
        everywhere = np.minimum(getattr(amount, split), available)
        quota = _only(everywhere, domains)
        if name == UPSAMPLED and quota.any():
            quota = np.round(quota * everywhere.sum() / quota.sum())
            if split == "train":
                plan.ran_out.update((amount, int(c)) for c in np.flatnonzero(quota > available))
        return np.minimum(quota, available).astype(np.int64)

    @cache
    def candidates(
        name: str, amount: Amount, seed: int, domains: Domains, level: float = 0, cell: int = 0
    ) -> Candidates:
        def rows(split: str) -> Quota:
            quota = level_zero(name, amount, split, domains).flatten()
            quota[cell] -= percent_of(quota[cell], level)
            return shuffle(split, seed).take(quota.reshape(manifest.shape))

        chosen = Selection(manifest.classes, rows("train"), rows("validation"), test_rows(domains))
        if not len(chosen.test):
            return ()
        if len(chosen.train) < SMALLEST_BATCH:
            plan.too_small.add((name, amount, domains))
            return ()
        where = f" on {manifest.domains[domains[0]]}" if len(domains) == 1 else ""
        held = f" of {' / '.join(manifest.cell_names(cell))}" if level else ""
        runs = tuple(Run(chosen, model, recipe, seed) for recipe in recipes)
        for run in runs:
            if plan.runs.setdefault(run.key, run) is run:
                description = f"{name}{where}, {amount}, level {level}{held}, seed {seed}"
                plan.descriptions[run.key] = description
        return runs

    alone = [(domain,) for domain in range(len(manifest.domains))]
    for name, amount, level, seed, cell in itertools.product(
        design.models, design.amounts, design.ood_levels, design.seeds, design.held_cells
    ):
        scopes = (design.pools if name == POOLED else alone) if tested.flat[cell] else []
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
