"""The multi-domain paper's two studies of digits on five backgrounds."""

from dataclasses import replace
from typing import Annotated, TypeVar

import numpy as np

from medlib.data import polymnist
from medlib.data.distributions import DISTRIBUTIONS
from medlib.data.grid import (
    CORRECTED,
    POOLED,
    SPECIALIZED,
    UPSAMPLED,
    Amount,
    Design,
    sampled_amounts,
)
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.sources import Source
from medlib.data.splits import cap_test_cells
from medlib.errors import InputError
from medlib.spec import Recipe
from medlib.studies.grid import PAPER_SEEDS, GridStudy, grid_presets
from medlib.studies.parameters import Count, GridParameters, Location, Several, one_of

UNIFORM, UNEVEN = "uniform", "uneven"
PAPER_TRAIN_PER_CELL, PAPER_VALIDATION_PER_CELL = 750, 250

# At the paper's batch of 512, a small training set would take only a handful of steps.
SCALED = {"batch_size": 128, "learning_rates": [1e-3], "test_images_per_cell": 100}
PAPER = {"seeds": PAPER_SEEDS[:1], "test_images_per_cell": polymnist.TEST_PER_CELL}


class DigitParameters(GridParameters):
    backgrounds: Several[Location] | None = None
    test_images_per_cell: Count


class PolyMNISTParameters(DigitParameters):
    distributions: Several[Annotated[str, one_of(*DISTRIBUTIONS, UNIFORM)]]
    peak_images_per_cell: Count


class ControlParameters(DigitParameters):
    models: Several[Annotated[str, one_of(POOLED, CORRECTED)]]


Checked = TypeVar("Checked", bound=DigitParameters)


class DigitStudy(GridStudy[Checked]):
    paper_dataset = "PolyMNIST"
    usual_headers = "digit", "modality"
    recipe = Recipe(learning_rate=5e-3, batch_size=512)

    def source(self) -> Source:
        return replace(super().source(), backgrounds=self.parameters.backgrounds)

    def own_dataset(self, cache: PixelCache) -> Manifest:
        return polymnist.from_mnist(None, self.parameters.backgrounds, cache)

    def arrange(self, manifest: Manifest) -> Manifest:
        return cap_test_cells(manifest, self.parameters.test_images_per_cell)

    def amounts(self) -> list[Amount]:
        """Percentages of the paper's 1,000 images a cell. The rest is for upsampled specialists."""
        counts = self.manifest.counts
        return sampled_amounts(
            self.sampling_percents,
            np.minimum(counts["train"], PAPER_TRAIN_PER_CELL),
            np.minimum(counts["validation"], PAPER_VALIDATION_PER_CELL),
            UNIFORM,
        )


class PolyMNIST(DigitStudy[PolyMNISTParameters]):
    """Figures 2 to 5, A.1 and A.2."""

    name = "polymnist"
    parameter_type = PolyMNISTParameters
    presets = grid_presets(
        every={"models": [POOLED, SPECIALIZED, UPSAMPLED]},
        scaled=SCALED | {"peak_images_per_cell": 50},
        quick={
            "distributions": ["d5_m2_s3", "d17_m2_s5", UNIFORM],
            "sampling_percents": [1, 2],
            "ood_levels": [0, 100],
        },
        laptop={
            "distributions": ["d3_m0_s3", "d5_m2_s3", "d9_m0_s5", "d17_m2_s5", UNIFORM],
            "sampling_percents": [1],
            "seeds": PAPER_SEEDS[:1],
            "epochs": 10,
        },
        paper=PAPER | {"distributions": [*DISTRIBUTIONS, UNIFORM], "peak_images_per_cell": 1000},
    )

    def amounts(self) -> list[Amount]:
        names = self.parameters.distributions
        uneven = [self.uneven_amount(name) for name in names if name != UNIFORM]
        uneven.sort(key=lambda amount: (amount.x, amount.train.sum()))
        return uneven + (super().amounts() if UNIFORM in names else [])

    def uneven_amount(self, name: str) -> Amount:
        """One of the 24 distributions, as far as the dataset can fill it."""
        manifest = self.manifest
        wanted = DISTRIBUTIONS[name].counts(manifest.shape, self.parameters.peak_images_per_cell)
        available = manifest.counts["train"], manifest.counts["validation"]
        train, validation = np.minimum(wanted, available)
        median = float(np.median(train + validation))
        columns = {"distribution": name, "sampling_percent": 100}
        return Amount(UNEVEN, median, "Median images in a cell", columns, train, validation)


class PolyMNISTControl(DigitStudy[ControlParameters]):
    """Figure 6. In one modality, digits d and d + 5 share a class and nothing else."""

    name = "polymnist_control"
    parameter_type = ControlParameters
    presets = grid_presets(
        every={"models": [POOLED]},
        scaled=SCALED | {"sampling_percents": [10]},
        laptop={"epochs": 10},
        paper=PAPER | {"sampling_percents": [100]},
    )
    scaled_cell_counts = {"quick": 10, "laptop": 10}  # noqa: RUF012

    def arrange(self, manifest: Manifest) -> Manifest:
        labels = manifest.labels
        half, odd = divmod(len(labels), 2)
        if odd or half < 2:
            raise InputError(
                f"The control pairs classes off, so it needs an even number of them, four or more. "
                f"{manifest.name} has {len(labels)}."
            )
        pairs = tuple(
            f"{one} or {other}" for one, other in zip(labels, labels[half:], strict=False)
        )
        return replace(super().arrange(manifest), merged_classes=pairs * 2)

    def make_design(self) -> Design:
        labels, domains = self.manifest.labels, self.manifest.domains
        return replace(
            super().make_design(),
            pools=[(domain,) for domain in range(len(domains))],
            views=[label for label in labels for _ in domains],
        )
