"""The multi-domain paper's two studies of digits on five backgrounds."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from medlib.book.replay import Chapter
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers import polymnist
from medlib.data.readers.sources import Source
from medlib.data.splits import cap_test_cells
from medlib.errors import InputError
from medlib.experiment.parameters import Count, Location, Several, one_of
from medlib.grid.distributions import DISTRIBUTIONS
from medlib.grid.plan import (
    CORRECTED,
    POOLED,
    SPECIALIZED,
    UPSAMPLED,
    Amount,
    Design,
    sampled_amounts,
)
from medlib.grid.study import GRID_PRESETS, PAPER_SEEDS, GridStudy, PaperDataset
from medlib.recipe import Recipe

UNIFORM, UNEVEN = "uniform", "uneven"
PAPER_TRAIN_PER_CELL, PAPER_VALIDATION_PER_CELL = 750, 250
DIGIT_PRESETS = GRID_PRESETS.changed(
    # At the paper's batch of 512, a small training set would take only a handful of steps.
    scaled={"batch_size": 128, "learning_rates": [1e-3], "test_images_per_cell": 100, "epochs": 10},
    paper={"seeds": PAPER_SEEDS[:1], "test_images_per_cell": polymnist.TEST_PER_CELL},
)


class DigitStudy(Chapter, GridStudy):
    dataset = PaperDataset("PolyMNIST", ("digit", "modality"))
    recipe = Recipe(learning_rate=5e-3, batch_size=512)

    backgrounds: Several[Location] | None = None
    test_images_per_cell: Count

    def source(self) -> Source:
        return replace(super().source(), backgrounds=self.backgrounds)

    def default_dataset(self, cache: PixelCache) -> Manifest:
        return polymnist.from_mnist(None, self.backgrounds, cache)

    def settle(self, manifest: Manifest) -> Manifest:
        return cap_test_cells(super().settle(manifest), self.test_images_per_cell)

    def amounts(self) -> list[Amount]:
        """Percentages of the paper's 1,000 images a cell. The rest is for upsampled specialists."""
        train = np.minimum(self.manifest.counts["train"], PAPER_TRAIN_PER_CELL)
        validation = np.minimum(self.manifest.counts["validation"], PAPER_VALIDATION_PER_CELL)
        return sampled_amounts(self.percents(), train, validation, UNIFORM)


class PolyMNIST(DigitStudy):
    """Figures 2 to 5, A.1 and A.2."""

    name = "polymnist"
    presets = DIGIT_PRESETS.changed(
        every={"models": [POOLED, SPECIALIZED, UPSAMPLED]},
        scaled={"peak_images_per_cell": 50, "seeds": PAPER_SEEDS[:1]},
        quick={
            "distributions": ["d5_m2_s3", "d17_m2_s5", UNIFORM],
            "sampling_percents": [1, 2],
            "ood_levels": [0, 100],
        },
        laptop={
            "distributions": ["d3_m0_s3", "d5_m2_s3", "d9_m0_s5", "d17_m2_s5", UNIFORM],
            "sampling_percents": [1],
        },
        paper={"distributions": [*DISTRIBUTIONS, UNIFORM], "peak_images_per_cell": 1000},
    )

    distributions: Several[Annotated[str, one_of(*DISTRIBUTIONS, UNIFORM)]]
    peak_images_per_cell: Count

    def amounts(self) -> list[Amount]:
        uneven = [self.uneven_amount(name) for name in self.distributions if name != UNIFORM]
        uneven.sort(key=lambda amount: (amount.x, amount.train.sum()))
        return uneven + (super().amounts() if UNIFORM in self.distributions else [])

    def uneven_amount(self, name: str) -> Amount:
        """One of the 24 distributions, as far as the dataset can fill it."""
        wanted = DISTRIBUTIONS[name].counts(self.manifest.shape, self.peak_images_per_cell)
        available = self.manifest.counts["train"], self.manifest.counts["validation"]
        train, validation = np.minimum(wanted, available)
        median = float(np.median(train + validation))
        columns = {"distribution": name, "sampling_percent": 100}
        return Amount(UNEVEN, median, "Median images in a cell", columns, train, validation)


class PolyMNISTControl(DigitStudy):
    """Figure 6. In one modality, digits d and d + 5 share a class and nothing else."""

    name = "polymnist_control"
    presets = DIGIT_PRESETS.changed(
        every={"models": [POOLED]},
        scaled={"sampling_percents": [10], "cell_count": 10},
        paper={"sampling_percents": [100]},
    )

    models: Several[Annotated[str, one_of(POOLED, CORRECTED)]]

    def settle(self, manifest: Manifest) -> Manifest:
        labels = manifest.labels
        half, odd = divmod(len(labels), 2)
        if odd or half < 2:
            raise InputError(
                f"The control pairs classes off, so it needs an even number of them, four or more. "
                f"{manifest.name} has {len(labels)}."
            )
        pairs = tuple(f"{labels[k]} or {labels[k + half]}" for k in range(half))
        return replace(super().settle(manifest), merged_classes=pairs * 2)

    def design(self) -> Design:
        labels, domains = self.manifest.labels, self.manifest.domains
        return replace(
            super().design(),
            pools=[(domain,) for domain in range(len(domains))],
            reported_in=[label for label in labels for _ in domains],
        )
