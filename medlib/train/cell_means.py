"""Where an empty class × domain cell lies among frozen features, and the evidence for that."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medlib.examples import first_slices
from medlib.recipe import Filling

# A covariance needs several images for each of its axes.
IMAGES_AN_AXIS = 5


class Sample(NamedTuple):
    """Images as points, with the pooled head's logits. A patient's images share a unit."""

    points: Tensor
    logits: Tensor
    targets: Tensor
    domains: Tensor
    units: Tensor

    def where(self, chosen: Tensor) -> Sample:
        return Sample(*(column[chosen] for column in self))

    def joined(self, more: Sample) -> Sample:
        return Sample(*map(torch.cat, zip(self, more, strict=True)))

    def folds(self, count: int) -> Tensor:
        """By the order of patients' first images, so that their names do not matter."""
        _, firsts, units = np.unique(self.units, return_index=True, return_inverse=True)
        return torch.tensor(firsts.argsort().argsort()[units] % count)

    def one_of_each_unit(self) -> Tensor:
        """Whether each image is its patient's first."""
        is_first = torch.zeros(len(self.units), dtype=torch.bool)
        is_first[first_slices(self.units.numpy()).tolist()] = True
        return is_first


class Discriminant(NamedTuple):
    """Gaussian log likelihoods of each class, less what all classes share."""

    weights: Tensor
    biases: Tensor

    @classmethod
    def of(cls, means: Tensor, precision: Tensor | None = None) -> Discriminant:
        weights = means if precision is None else means @ precision
        return cls(weights, -0.5 * (weights * means).sum(dim=1))

    def scores(self, points: Tensor) -> Tensor:
        return points @ self.weights.T + self.biases


def whitening(features: Tensor, cells: Tensor, rule: Filling) -> tuple[Tensor, Tensor]:
    """A centre, and axes (width, `rule.axes`) along which the images of a cell vary by about 1."""
    centre, spread = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    count = min(rule.axes, features.shape[1], max(len(features) // IMAGES_AN_AXIS, 1))
    standard = (features - centre) / spread
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        axes = torch.svd_lowrank(standard, min(count * 4 // 3, *features.shape))[2][:, :count]
    points, members = (standard @ axes).double(), cells.unique(return_inverse=True)[1]
    within = points - _means(points, members, int(members.max()) + 1)[members]
    covariance = within.T @ within / len(points)
    sphere = covariance.diag().mean().clamp(min=1e-6) * torch.eye(count, dtype=torch.double)
    root = torch.linalg.cholesky(covariance.lerp(sphere, rule.shrinkage))
    axes = axes / spread[:, None] @ root.inverse().T.float()
    return centre, functional.pad(axes, (0, rule.axes - count))


@dataclass(frozen=True)
class Cells:
    """The `counts` (domains, classes) and `means` (domains, classes, axes) of labelled images."""

    counts: Tensor
    means: Tensor
    rule: Filling

    @classmethod
    def of(cls, labelled: Sample, grid: torch.Size, rule: Filling) -> Cells:
        cells = labelled.domains * grid[1] + labelled.targets
        counts = cells.bincount(minlength=grid.numel()).view(grid).double()
        return cls(counts, _means(labelled.points, cells, grid.numel()).unflatten(0, grid), rule)

    def without(self, domain: int, label: int) -> Cells:
        counts = self.counts.clone()
        counts[domain, label] = 0
        return replace(self, counts=counts)

    @property
    def trust(self) -> Tensor:
        """How much a cell's own mean counts beside its predicted one."""
        return self.counts / (self.counts + self.rule.prior_images)

    @cached_property
    def additive(self) -> Tensor:
        """Every cell's mean as a domain's vector plus a class's, by weighted least squares."""
        weighted = self.trust[..., None] * self.means
        vectors = self._inverse @ torch.cat([weighted.sum(dim=1), weighted.sum(dim=0)])
        domains, classes = vectors.split(list(self.counts.shape))
        return domains[:, None] + classes

    @cached_property
    def is_fillable(self) -> Tensor:
        """Empty cells whose class and domain are linked by a chain of labelled cells."""
        # Linked vectors can shift together without changing the fit, and others cannot.
        free = torch.eye(len(self._normal)) - self._inverse @ self._normal
        return (self.counts == 0) & (free[: len(self.counts), len(self.counts) :] < -1e-6)

    @cached_property
    def _normal(self) -> Tensor:
        trust = self.trust
        rows = [trust.sum(dim=1).diag(), trust], [trust.T, trust.sum(dim=0).diag()]
        return torch.cat([torch.cat(row, dim=1) for row in rows])

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.linalg.pinv(self._normal, rtol=1e-9, hermitian=True)

    @cached_property
    def _precision(self) -> Tensor:
        """It discounts the directions in which the additive fit misses the labelled cells."""
        shares = self.trust / self.trust.sum()
        missed = ((self.means - self.additive) * shares[..., None].sqrt()).flatten(0, 1)
        return (torch.eye(missed.shape[1]) + self.rule.discount * missed.T @ missed).inverse()

    def predicted(self, domain: int) -> Discriminant:
        return Discriminant.of(self.additive[domain], self._precision)

    def settled(self, domain: int) -> Tensor:
        """A domain's means (classes, axes): nearly its own where it has many images."""
        return self.additive[domain].lerp(self.means[domain], self.trust[domain, :, None])

    def mean_of(
        self, domain: int, label: int, images: Sample, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A cell's mean, given these images' shares in it, and the `nearness` of each.

        That is to the mean of the other patients, or any few images would confirm themselves.
        """
        # The last column counts the images.
        weighted = shares[:, None] * functional.pad(images.points, (0, 1), value=1)
        prior = functional.pad(self.additive[domain, label], (0, 1), value=1)
        total = weighted.sum(dim=0) + self.rule.prior_images * prior
        units = images.units.unique(return_inverse=True)[1]
        others = total - torch.zeros_like(weighted).index_add(0, units, weighted)[units]
        offsets = images.points - others[:, :-1] / others[:, -1:]
        return total[:-1] / total[-1], -0.5 * offsets.square().sum(dim=1)


def move(cells: Cells, domain: int, images: Sample, odds: Tensor) -> tuple[Tensor, Tensor]:
    """Expectation-maximisation of the fillable cells' means alone, over unlabelled images.

    `odds` are the predicted means'. Returns the means, and each image's scores (images, classes).
    """
    means, is_free = cells.settled(domain), cells.is_fillable[domain]
    is_absent = (cells.counts[domain] == 0) & ~is_free
    # The odds are often off by a constant, so the start is by rank: an even share for each class.
    best, likeliest = odds.masked_fill(~is_free, -math.inf).max(dim=1)
    is_high = best >= best.quantile(1 - is_free.sum().item() / (~is_absent).sum().item())
    shares = torch.zeros_like(odds).scatter(1, likeliest[:, None], is_high[:, None].double())
    scores = nearness(images, means).masked_fill(is_absent, -math.inf)
    for _ in range(cells.rule.rounds):
        for k in is_free.nonzero().flatten().tolist():
            means[k], scores[:, k] = cells.mean_of(domain, k, images, shares[:, k])
        shares = scores.softmax(dim=1)
    return means, scores


def nearness(images: Sample, means: Tensor) -> Tensor:
    """Log likelihoods (images, classes)."""
    return -0.5 * torch.cdist(images.points, means) ** 2


class Excess(NamedTuple):
    """A cluster's `size`, Mantel and Haenszel's z, and its share that is left unexplained."""

    size: int = 0
    evidence: float = 0.0
    purity: float = 0.0

    def is_clear(self, rule: Filling) -> bool:
        is_large = self.size >= rule.least_patients
        return is_large and self.evidence > rule.least_evidence and self.purity > rule.least_purity


def excess(unlabelled: tuple[Tensor, Tensor], labelled: tuple[Tensor, Tensor]) -> Excess:
    """Whether a cluster takes more of the unlabelled images than of the labelled classes' own.

    Each side has its images' nearest labelled class, and whether the cluster takes them. They are
    compared within each such class, since the two may mix the classes differently.
    """
    surplus = variance = explained = 0.0
    for nearest in unlabelled[0].unique():
        ours, theirs = (taken[near == nearest] for near, taken in (unlabelled, labelled))
        taken, wrongly, total = int(ours.sum()), int(theirs.sum()), len(ours) + len(theirs)
        if not len(theirs):
            explained += taken
            continue
        share = (taken + wrongly) / total
        surplus += taken - len(ours) * share
        variance += len(ours) * len(theirs) * share * (1 - share) / (total - 1)
        false_odds = (wrongly + 0.5) / (len(theirs) - wrongly + 0.5)
        explained += min(taken, (len(ours) - taken) * false_odds)
    if not (variance and (size := int(unlabelled[1].sum()))):
        return Excess()
    return Excess(size, surplus / variance**0.5, 1 - explained / size)


def _means(points: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = points.new_zeros(count, points.shape[1]).index_add(0, groups, points)
    return sums / groups.bincount(minlength=count).clamp(min=1)[:, None]
