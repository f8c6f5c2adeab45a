"""ID and OOD accuracy of a grid study (the multi-domain paper, section 3.1.2).

Every score is a weighted mean of cell recalls, so one array of cell weights gives both the rows
of `scores.csv` and their averages under the bootstrap.
"""

import itertools
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from medlib.data.selection import percent_of
from medlib.examples import Rows
from medlib.grid.plan import Amount, Design, Plan
from medlib.report.intervals import RESAMPLES, Draws, Strata, image_weights
from medlib.store import Record, Store, best_on_validation

# The last is the balanced accuracy of the held cell's whole domain. It follows from the others, and
# is given only in averages.
SCORES = ("ood_accuracy", "id_accuracy", "id_same_domain", "domain_accuracy")
ALL_CELLS = "(all)"

NO_TEST_IMAGE = "the cell has no test image"
TOO_SMALL = "too few images to train"
NO_RIVAL = "scored, but another model has too few images to train"
FAILED = "a training failed"


@dataclass(frozen=True)
class GridScores:
    """`rows` has a trial in each row, with the `gap` that keeps it out of the averages, if any.

    `draws` are means over held cells, (amounts, levels, models, parts, metrics). `defined` is
    (amounts, levels, parts, metrics), and false where there was nothing that could be scored.
    `cells` has each cell's own recall: at level 0, and at the levels where it is the held cell.
    """

    rows: pd.DataFrame
    parts: list[str]
    draws: Draws
    defined: np.ndarray
    cells: pd.DataFrame


def score_grid(plan: Plan, store: Store, records: dict[str, Record]) -> GridScores:
    """A score that needs a run missing from `records` is blank, as is each average over it."""
    design = plan.design
    scorer = _Scorer(plan, store, records)
    shape = len(design.amounts), len(design.ood_levels), len(design.models)
    averages = len(scorer.parts), len(SCORES)
    values = np.zeros((*shape, *averages, len(design.seeds), 1 + RESAMPLES), np.float32)
    shares = np.zeros((*shape[:2], 1, *averages, len(scorer.sizes)))
    rows: list[dict] = []
    recalls = np.zeros((*shape, len(scorer.sizes)))
    for (a, amount), (s, seed), (o, level) in itertools.product(
        enumerate(design.amounts), enumerate(design.seeds), enumerate(design.ood_levels)
    ):
        block = scorer.score(amount, level, seed)
        rows += block.rows
        values[a, o, ..., s, :] = block.means
        shares[a, o] += block.shares / len(design.seeds)
        recalls[a, o] += block.recalls / len(design.seeds)
    draws, defined = Draws.of(values, scorer.strata, shares), shares[:, :, 0].sum(axis=-1) > 0
    cells = _cell_table(design, recalls, scorer.sizes)
    return GridScores(pd.DataFrame(rows), scorer.parts, draws, defined, cells)


def _cell_table(design: Design, recalls: np.ndarray, test_sizes: np.ndarray) -> pd.DataFrame:
    manifest, rows = design.manifest, []
    for a, o, m, cell in np.argwhere(~np.isnan(recalls)).tolist():
        amount, level = design.amounts[a], design.ood_levels[o]
        images = min(amount.train.flat[cell], manifest.counts["train"].flat[cell])
        place = amount.series, amount.x, level, list(design.models)[m], *manifest.cell_names(cell)
        sizes = images - percent_of(images, level), test_sizes[cell]
        rows.append((*place, *sizes, recalls[a, o, m, cell].round(5)))
    names = "series x ood_level model label domain train_images test_images recall"
    return pd.DataFrame(rows, columns=names.split())


class _Block(NamedTuple):
    """One amount, level and seed, with axes named as in `_Scorer`."""

    rows: list[dict]  # of scores.csv
    means: np.ndarray  # (m, v, k, 1 + resamples)
    shares: np.ndarray  # (v, k, c): each cell's weight in a mean
    recalls: np.ndarray  # (m, c): each cell's own


class _Scorer:
    """Scores all models and held cells of one amount, level and seed at a time.

    In the einsums m is the model, h the held cell, c the scored cell, k the metric, v the part
    of the grid that is reported, and i the image.
    """

    def __init__(self, plan: Plan, store: Store, records: dict[str, Record]) -> None:
        self.plan, self.store, self.records = plan, store, records
        self.manifest = manifest = plan.design.manifest
        test = manifest.scored(manifest.split_rows["test"])
        test = test[np.argsort(manifest.cells[test], kind="stable")]
        self.image_count = len(test)
        self.column_of_row = np.zeros(len(manifest.rows), np.int64)
        self.column_of_row[test] = np.arange(len(test))
        self.image_weights = image_weights(manifest.units[test], manifest.cells[test])
        self.sizes = np.bincount(manifest.cells[test], minlength=np.prod(manifest.shape))
        members = manifest.cells[test, None] == np.arange(len(self.sizes))
        self.strata = Strata.of(manifest.units[test], members)
        ends = self.sizes.cumsum()
        self.spans = [slice(end - size, end) for end, size in zip(ends, self.sizes, strict=True)]

        self.held = np.array(plan.design.held_cells)
        cells, domain_count = np.arange(len(self.sizes)), len(manifest.domains)
        itself = self.held[:, None] == cells
        same_domain = self.held[:, None] % domain_count == cells % domain_count
        self.metric_cells = np.stack([itself, ~itself, ~itself & same_domain, same_domain])
        part_of_held = np.array(plan.design.reported_in)[self.held]
        names = sorted(set(part_of_held[self.sizes[self.held] > 0].tolist()))
        self.parts = [ALL_CELLS, *names]
        self.in_part = np.stack(
            [np.ones(len(self.held), bool), *(part_of_held == n for n in names)]
        )
        self.layout = cache(self._layout)
        self.scored = cache(lambda test: test.examples().scored())
        self.hits = lru_cache(maxsize=256)(self._hits)

    def score(self, amount: Amount, level: float, seed: int) -> _Block:
        hits, covered, failed = self._gather(amount, level, seed)
        right = np.stack([hits[..., span].sum(axis=-1) for span in self.spans], axis=-1)
        recalls = _blank(right / np.maximum(self.sizes, 1), ~covered | failed)
        # Models are compared only on cells that all of them can score.
        weights = _normalised(self.metric_cells & covered.all(axis=0), axis=2)
        counted = self.in_part[:, None] & weights.any(axis=2)
        cell_weights = (_normalised(counted, axis=2)[..., None] * weights).astype(np.float32)

        trial = {**amount.columns, "ood_level": level}
        rows = self._rows(trial, seed, self._scores(recalls, weights), self._gaps(covered, failed))
        # Above level 0, a cell's own recall is that of the trial that holds it out.
        own = _blank(recalls, ~self.metric_cells[0]) if level else recalls
        means = self._means(hits, cell_weights, failed)
        return _Block(rows, means, cell_weights.sum(axis=2), np.fmax.reduce(own, axis=1))

    def _scores(self, recalls: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(m, k, h), blank where a cell that counts has no recall, or none counts."""
        scores = np.einsum("khc,mhc->mkh", weights, np.nan_to_num(recalls))
        lacking = np.einsum("khc,mhc->mkh", weights, np.isnan(recalls)) > 0
        scores = _blank(scores, lacking | ~weights.any(axis=2))
        # A model's recall of the held cell is given even where its rival has none.
        scores[:, 0] = self._of_held(recalls)
        return scores

    def _gaps(self, covered: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """(m, h): why a trial is in no average, or blank."""
        has_model = self._of_held(covered)
        reasons = {
            NO_TEST_IMAGE: self.sizes[self.held] == 0,
            TOO_SMALL: ~has_model,
            FAILED: failed.any(axis=2),
            NO_RIVAL: ~has_model.all(axis=0),
        }
        return np.select(list(reasons.values()), list(reasons), "")

    def _of_held(self, values: np.ndarray) -> np.ndarray:
        """(m, h, c) to (m, h), where the scored cell is the held one."""
        return values[:, np.arange(len(self.held)), self.held]

    def _rows(self, trial: dict, seed: int, scores: np.ndarray, gaps: np.ndarray) -> list[dict]:
        rows = []
        for m, model in enumerate(self.plan.design.models):
            for h, cell in enumerate(self.held):
                label, domain = self.manifest.cell_names(cell)
                place = {"model": model, **trial, "held_label": label, "held_domain": domain}
                measured = dict(zip(SCORES[:3], scores[m, :3, h], strict=True))
                rows.append(place | {"seed": seed, **measured, "gap": gaps[m, h]})
        return rows

    def _gather(
        self, amount: Amount, level: float, seed: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which images (m, h, i) are right, and which cells (m, h, c) have a model or lost it."""
        models = self.plan.design.models
        hits = np.zeros((len(models), len(self.held), self.image_count), np.float32)
        covered, failed = np.zeros((2, len(models), len(self.held), len(self.sizes)), bool)
        for (m, model), (h, cell) in itertools.product(enumerate(models), enumerate(self.held)):
            for candidates in self.plan.trials[model, amount, level, seed, cell]:
                test = candidates[0].selection.test
                columns, _, cells = self.layout(test)
                covered[m, h, cells] = True
                if run := best_on_validation(candidates, self.records):
                    hits[m, h, columns] = self.hits(run.key, test)
                else:
                    failed[m, h, cells] = True
        return hits, covered, failed

    def _means(self, hits: np.ndarray, cell_weights: np.ndarray, failed: np.ndarray) -> np.ndarray:
        flat = cell_weights.reshape(-1, *cell_weights.shape[2:])
        by_image = np.concatenate(
            [flat[:, :, cell] @ hits[..., span] for cell, span in enumerate(self.spans)], axis=-1
        )
        means = by_image.reshape(-1, self.image_count) @ self.image_weights.T
        blank = (np.einsum("vkhc,mhc->mvk", cell_weights, failed) > 0) | ~cell_weights.any((2, 3))
        return _blank(means.reshape(*blank.shape, -1), blank[..., None])

    def _layout(self, test: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The columns and targets of a run's test images, and the cells that they fill."""
        rows = self.manifest.scored(test.indices())
        cells = np.unique(self.manifest.cells[rows])
        return self.column_of_row[rows], self.manifest.targets[rows], cells

    def _hits(self, key: str, test: Rows) -> np.ndarray:
        _, targets, _ = self.layout(test)
        return self.store.predicted(key)[self.scored(test)] == targets


def _normalised(members: np.ndarray, axis: int) -> np.ndarray:
    return members / np.maximum(members.sum(axis=axis, keepdims=True), 1)


def _blank(values: np.ndarray, where: ArrayLike) -> np.ndarray:
    return np.where(where, np.nan, values)
