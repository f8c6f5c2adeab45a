"""Fill a pooled head's empty cells, as far as the data bears each step out.

The first step predicts a cell's mean, and is trusted if it gains on labelled cells that are hidden
in turn. The second moves that mean with unlabelled images, and is trusted if they hold a cluster
that the labelled classes do not explain. Each is held to a cost on the domain's validation images.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from medlib.models.methods.filled import MOVED, PREDICTED, UNFILLED, Filled, against_labelled
from medlib.recipe import Filling
from medlib.train.batches import Images
from medlib.train.cell_means import (
    Cells,
    Discriminant,
    Excess,
    Sample,
    excess,
    move,
    nearness,
    whitening,
)
from medlib.train.learner import Learner

STEP_NAMES = {UNFILLED: "unfilled", PREDICTED: "predicted", MOVED: "moved"}
# What may be added to a predicted cell's log odds, which are low since its mean is inexact.
OFFSETS = torch.arange(-4.0, 11.0)
# A cell is rehearsed if it has so many validation images, and it takes so many cells to tell.
FEWEST_IMAGES, FEWEST_REHEARSED, MOST_REHEARSED = 5, 3, 40
FOLDS, SUGGESTED_IMAGES = 4, 10


class Fill(NamedTuple):
    """One domain's two discriminants, and for each class its step, offset and `excess`.

    `ranks` (unlabelled images, classes) are higher for an image that is likelier of that class.
    """

    rules: tuple[Discriminant, Discriminant]
    steps: Tensor
    offsets: Tensor
    excess: dict[int, Excess]
    ranks: Tensor


@dataclass(frozen=True)
class Domain:
    """One domain's images, beside the whole grid's labelled cells."""

    cells: Cells
    number: int
    training: Sample
    validation: Sample
    unlabelled: Sample

    @classmethod
    def each(cls, cells: Cells, *samples: Sample) -> list[Domain]:
        numbers = range(len(cells.counts))
        return [cls(cells, d, *(one.where(one.domains == d) for one in samples)) for d in numbers]

    @property
    def is_labelled(self) -> Tensor:
        return self.cells.counts[self.number] > 0

    @property
    def fillable(self) -> list[int]:
        return self.cells.is_fillable[self.number].nonzero().flatten().tolist()

    @property
    def known(self) -> Sample:
        """The validation images of its labelled classes."""
        return self.validation.where(self.is_labelled[self.validation.targets])

    def hiding(self, label: int) -> Domain:
        training = self.training.where(self.training.targets != label)
        return replace(self, cells=self.cells.without(self.number, label), training=training)

    def odds(self, rule: Discriminant, images: Sample) -> Tensor:
        return against_labelled(rule.scores(images.points), self.is_labelled)

    def nearest(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(~self.is_labelled, -math.inf).argmax(dim=1)

    def stakes(self, images: Sample) -> Tensor:
        """The mean recall of the labelled classes that is lost if each image is taken away."""
        counts = images.targets.bincount()
        is_right = self.nearest(images.logits) == images.targets
        return is_right / counts[images.targets] / counts.count_nonzero()

    def affordable(self, rule: Discriminant, label: int, cost: float) -> float:
        """The largest offset that costs the labelled classes no more than `cost`."""
        odds, order = self.odds(rule, self.known)[:, label].sort(descending=True)
        taken = int((self.stakes(self.known)[order].cumsum(dim=0) <= cost).sum())
        return -odds[min(taken, len(odds) - 1)].item() - 1e-3

    def fill(self, offset: float | None) -> Fill:
        """With no `offset`, the first step is not trusted."""
        cells, rule, known = self.cells, self.cells.rule, self.known
        predicted, means = cells.predicted(self.number), cells.settled(self.number)
        steps, offsets = torch.full((len(means),), UNFILLED), torch.zeros(len(means))
        ranks, found = self.odds(predicted, self.unlabelled), {}
        # With no validation image, nothing could tell what a step costs.
        fillable = self.fillable if len(known.points) else []
        if fillable and len(ranks):
            moved, scores = move(cells, self.number, self.unlabelled, ranks)
            found = self._clusters()
        for label in fillable:
            if label in found and found[label].is_clear(rule):
                means[label], ranks[:, label] = moved[label], scores.log_softmax(dim=1)[:, label]
                most = self.affordable(Discriminant.of(means), label, rule.moved_cost)
                steps[label], offsets[label] = MOVED, min(rule.moved_offset, most)
            elif offset is not None:
                most = self.affordable(predicted, label, rule.predicted_cost / len(fillable))
                steps[label], offsets[label] = PREDICTED, min(offset, most)
        return Fill((predicted, Discriminant.of(means)), steps, offsets, found, ranks)

    def outcome(self, rule: Discriminant, label: int, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """At each offset, on validation: the cell's recall, and the labelled classes' mean loss."""
        own, known = self.validation.where(self.validation.targets == label), self.known
        recalled, taken = (
            (self.odds(rule, images)[:, label] + offsets[:, None] > 0).float()
            for images in (own, known)
        )
        return recalled.mean(dim=1), taken @ self.stakes(known)

    def _clusters(self) -> dict[int, Excess]:
        """Each unlabelled image is judged by means that were moved without its fold.

        A mean finds some quirk in any images that it is fitted to, which would pass for a cluster.
        """
        pool, labelled = self.unlabelled, self.training.joined(self.known)
        odds = self.odds(self.cells.predicted(self.number), pool)
        scores, usual = torch.zeros_like(odds), self._as_if_new(labelled)
        folds, labelled_folds = pool.folds(FOLDS), labelled.folds(FOLDS)
        if pool.one_of_each_unit().sum() < max(FOLDS, self.cells.rule.least_patients):
            return {}
        is_free = self.cells.is_fillable[self.number]
        for fold in range(FOLDS):
            rest, theirs = folds != fold, labelled_folds == fold
            means, _ = move(self.cells, self.number, pool.where(rest), odds[rest])
            scores[~rest] = nearness(pool.where(~rest), means)
            usual[theirs] = nearness(labelled.where(theirs), means).where(is_free, usual[theirs])
        sides = (pool, scores), (labelled, usual)
        return {k: excess(*(self._taken(k, *side) for side in sides)) for k in self.fillable}

    def _as_if_new(self, labelled: Sample) -> Tensor:
        """The `nearness` of images that start with the training ones, which made the means."""
        training, scores = self.training, nearness(labelled, self.cells.settled(self.number))
        for label in training.targets.unique().tolist():
            own = (training.targets == label).nonzero().flatten()
            shares = torch.ones(len(own))
            scores[own, label] = self.cells.mean_of(
                self.number, label, training.where(own), shares
            )[1]
        return scores

    def _taken(self, label: int, images: Sample, scores: Tensor) -> tuple[Tensor, Tensor]:
        """A patient's images are alike, so one of them counts."""
        is_rival = self.is_labelled | self.cells.is_fillable[self.number]
        scores = scores[images.one_of_each_unit()].masked_fill(~is_rival, -math.inf)
        return self.nearest(scores), scores.argmax(dim=1) == label


def rehearsals(domains: list[Domain]) -> list[tuple[Domain, int]]:
    """Labelled cells that could be filled if they were hidden, each with its domain so changed."""
    sizes = [
        (count, domain.number, label)
        for domain in domains
        for label, count in enumerate(domain.known.targets.bincount().tolist())
        if FEWEST_IMAGES <= count < len(domain.known.targets)
    ]
    largest = sorted(sizes, reverse=True)[:MOST_REHEARSED]
    hidden = [(domains[number].hiding(label), label) for _, number, label in largest]
    return [(domain, label) for domain, label in hidden if label in domain.fillable]


def rehearsed_offset(hidden: list[tuple[Domain, int]]) -> float | None:
    """The one that gains most recall over all classes. None if that gain is not clear."""

    def gains(domain: Domain, label: int) -> Tensor:
        rule, cost = domain.cells.predicted(domain.number), domain.cells.rule.predicted_cost
        most = domain.affordable(rule, label, cost / len(domain.fillable))
        recall, lost = domain.outcome(rule, label, OFFSETS.clamp(max=most))
        return recall - lost * len(domain.known.targets.unique())

    if len(hidden) < FEWEST_REHEARSED:
        return None
    by_cell = torch.stack([gains(*pair) for pair in hidden])
    best = by_cell[:, place := by_cell.mean(dim=0).argmax()]
    return OFFSETS[place].item() if best.mean() > 2 * best.std() / len(best) ** 0.5 else None


@torch.no_grad()
def fill_cells(
    learner: Learner, rule: Filling, training: Images, validation: Images
) -> dict[str, list]:
    """Set the rules of the learner's model. Returns what it did, for the run's record."""
    model, job = learner.model.eval(), learner.job
    assert isinstance(model, Filled)
    grid, features = model.steps.shape, training.whole()
    numbers = torch.tensor(job.train.domains * grid[1] + job.train.targets)
    space = whitening(features[:, -model.width :].cpu(), numbers, rule)
    model.load_learned(dict(zip(("centre", "axes"), space, strict=True)))

    def sample(images: Images) -> Sample:
        seen, examples = images.whole() if len(images) else features[:0], images.examples
        columns = examples.targets, examples.domains, examples.units.view("i8")
        answers = model.points(seen).cpu().double(), model.from_prefix(seen).cpu()
        return Sample(*answers, *(torch.tensor(column).long() for column in columns))

    none = job.train.take(job.train.scored()[:0])
    labelled, pool = sample(training), sample(learner.inputs(job.unlabelled or none))
    cells = Cells.of(labelled, grid, rule)
    domains = Domain.each(cells, labelled, sample(validation), pool)
    offset = rehearsed_offset(hidden := rehearsals(domains))
    fills = [domain.fill(offset) for domain in domains]
    model.load_learned(_state(fills) | {"is_labelled": cells.counts > 0})
    return {
        "cells": [
            _report(domain, fill, label, (pool.domains == domain.number).nonzero().flatten())
            for domain, fill in zip(domains, fills, strict=True)
            for label in (~domain.is_labelled).nonzero().flatten().tolist()
        ],
        "rehearsal": [_rehearsed(domain, label, offset) for domain, label in hidden],
    }


def _state(fills: list[Fill]) -> dict[str, Tensor]:
    return {
        "weights": torch.stack([rule.weights for fill in fills for rule in fill.rules]),
        "biases": torch.stack([rule.biases for fill in fills for rule in fill.rules]),
        "steps": torch.stack([fill.steps for fill in fills]),
        "offsets": torch.stack([fill.offsets for fill in fills]),
    }


def _report(domain: Domain, fill: Fill, label: int, rows: Tensor) -> dict:
    """`rows` are the domain's places among all the unlabelled images."""
    order = fill.ranks[:, label].argsort(descending=True, stable=True)
    likeliest = rows[order][domain.unlabelled.where(order).one_of_each_unit()]
    _, evidence, purity = fill.excess.get(label, [None] * 3)
    is_fillable = label in domain.fillable
    return _measured(domain, fill, label) | {
        "is_fillable": is_fillable,
        "is_checked": len(domain.known.points) > 0,
        "unlabelled": len(rows),
        "evidence": evidence,
        "purity": purity,
        "likeliest": likeliest[:SUGGESTED_IMAGES].tolist() if is_fillable else [],
    }


def _rehearsed(domain: Domain, label: int, offset: float | None) -> dict:
    return _measured(domain, domain.fill(offset), label)


def _measured(domain: Domain, fill: Fill, label: int) -> dict:
    """`recall` is None where validation has no image of the cell."""
    step, recall, cost = int(fill.steps[label]), 0.0, 0.0
    if step != UNFILLED:
        recall, cost = map(float, domain.outcome(fill.rules[step], label, fill.offsets[[label]]))
    has_images = (domain.validation.targets == label).any()
    place = {"label": label, "domain": domain.number, "step": STEP_NAMES[step]}
    return place | {"recall": recall if has_images else None, "cost": cost}
