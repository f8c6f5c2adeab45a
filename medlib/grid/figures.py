"""Figures laid out as the class × domain grid."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from medlib.data.manifest import SPLITS, Manifest
from medlib.data.selection import percent_of
from medlib.grid.plan import Amount, Design, name_of
from medlib.grid.results import GridResults
from medlib.report.style import WIDTH_INCHES, Plot, heat_map, name_cells, panels, short, styled
from medlib.squares import Squares

MOST_EXAMPLE_CELLS_A_SIDE = 20


def counts(manifest: Manifest) -> Plot:
    """The paper's Figures 2c and 2d."""
    grids = {
        f"{split} ({manifest.counts[split].sum():,})": manifest.counts[split] for split in SPLITS
    }
    return count_grids(manifest, grids, "Images of each class and domain in each split.")


def largest_amounts(design: Design) -> Plot:
    """The training images at the end of each series."""
    last = {amount.series: amount for amount in design.amounts}
    grids = {f"{a.series}, sampled at {a.x:g}%": a.train for a in last.values()}
    return count_grids(design.manifest, grids, "Training images of each class and domain.")


@styled
def count_grids(manifest: Manifest, grids: Mapping[str, np.ndarray], caption: str) -> Plot:
    """Panels of counts (classes, domains) on one colour scale."""
    label_count, domain_count = manifest.shape
    columns = min(len(grids), max(1, 20 // domain_count))
    rows = math.ceil(len(grids) / columns)
    height = 0.6 + 0.19 * label_count
    figure, axes = panels(manifest.name, rows, columns, height, sharey=True)
    most = max(grid.max() for grid in grids.values())
    for axis, (name, grid) in zip(axes.flat, grids.items(), strict=False):
        heat_map(axis, grid, manifest.labels, manifest.domains, most)
        axis.set_title(name, size=9)
    for axis in axes.flat[len(grids) :]:
        axis.set_axis_off()
    return Plot(figure, caption)


def amounts(manifest: Manifest, shown: Sequence[Amount]) -> Plot | None:
    """The paper's Figure A.1."""
    grids = {f"{a.columns['distribution']} (median {a.x:g})": a.train + a.validation for a in shown}
    caption = "Training and validation images under each distribution, in order of median."
    return count_grids(manifest, grids, caption) if grids else None


def hold_out(manifest: Manifest, amount: Amount, cell: tuple[int, int], level: float) -> Plot:
    """The paper's Figure 2b. A cell beyond the grid is moved to its edge."""
    number = int(np.ravel_multi_index(cell, manifest.shape, mode="clip"))
    before, after = amount.train + amount.validation, amount.train + amount.validation
    after.flat[number] -= sum(
        percent_of(c.flat[number], level) for c in (amount.train, amount.validation)
    )
    held = " / ".join(manifest.cell_names(number))
    grids = {"level 0": before, f"level {level:g} for {short(held)}": after}
    return count_grids(manifest, grids, "Training and validation images, with one cell held out.")


@styled
def marginals(manifest: Manifest, amount: Amount) -> Plot:
    """The paper's Figure 2a."""
    grid = amount.train + amount.validation
    figure, [axes] = panels(manifest.name, 1, 3, 0.6 + 0.19 * len(grid))
    sides = (
        ("class", manifest.labels, grid.max(axis=1)),
        ("domain", manifest.domains, grid.max(axis=0)),
    )
    for axis, (side, names, peaks) in zip(axes, sides, strict=False):
        axis.barh(range(len(names)), peaks / max(grid.max(), 1), tick_label=[*map(short, names)])
        axis.set(title=f"Weight of each {side}", xlabel="Share of the fullest cell")
        axis.invert_yaxis()
    heat_map(axes[2], grid, manifest.labels, manifest.domains, grid.max())
    axes[2].set_title("Images")
    return Plot(
        figure, f"The distribution {amount.columns['distribution']}, as a product of weights."
    )


@styled
def examples(manifest: Manifest) -> Plot:
    """The paper's Figure 1. The longer of the grid's sides runs across the page."""
    classes, domains = (
        names[:MOST_EXAMPLE_CELLS_A_SIDE] for names in (manifest.labels, manifest.domains)
    )
    pixels = Squares(manifest.pixels)
    side, gap = pixels.shape[1], max(1, pixels.shape[1] // 14)
    tiles = np.full((len(domains), len(classes), side + gap, side + gap, 3), 255, np.uint8)
    tiles[:, :, :side, :side] = 238
    training = manifest.split_rows["train"]
    for cell, first in zip(*np.unique(manifest.cells[training], return_index=True), strict=True):
        label, domain = divmod(cell, len(manifest.domains))
        if label < len(classes) and domain < len(domains):
            tiles[domain, label, :side, :side] = pixels[manifest.rows.position[training[first]]]
    down, across = domains, classes
    if len(down) > len(across):
        tiles, down, across = tiles.swapaxes(0, 1), across, down

    tile_inches = min(1.1, (WIDTH_INCHES - 1) / len(across))
    figure, [[axis]] = panels(manifest.name, 1, 1, tile_inches * len(down) + 0.3)
    mosaic = tiles.swapaxes(1, 2).reshape(len(down) * (side + gap), -1, 3)
    axis.imshow(mosaic, extent=(-0.5, len(across) - 0.5, len(down) - 0.5, -0.5))
    name_cells(axis, down, across, tile_inches)
    caption = f"One training image of each cell, at the {side} px that the study uses."
    if (classes, domains) != (manifest.labels, manifest.domains):
        caption += f" Only the first {MOST_EXAMPLE_CELLS_A_SIDE} classes and domains are shown."
    if 0 in manifest.counts["train"]:
        caption += " A pale square is an empty cell."
    return Plot(figure, caption)


def amounts_of(results: GridResults) -> dict[str, dict]:
    """The first series' amounts of data by name, each as its columns in `scores`."""
    first = results.accuracy[results.accuracy.series == results.accuracy.series.iloc[0]]
    columns = first.columns.intersection(results.scores.loc[:, "model":"ood_level"].columns[1:-1])
    return {name_of(row, ", "): row for row in first[columns].drop_duplicates().to_dict("records")}


@styled
def held_out_recall(
    results: GridResults, amount: dict | None = None, level: float | None = None
) -> Plot:
    """Which cells survive being held out: by default with the most data, at the highest level."""
    amount = amount or list(amounts_of(results).values())[-1]
    level = results.scores.ood_level.max() if level is None else level
    scores = results.scores.merge(pd.DataFrame([amount | {"ood_level": level}]))
    metrics = {"ood_accuracy": "the cell", "id_same_domain": "its domain's other classes"}
    by_cell = scores.groupby(["model", "held_label", "held_domain"])[list(metrics)]
    recalls, models = 100 * by_cell.mean(skipna=False), scores.model.unique()
    height = 0.65 + 0.2 * scores.held_label.nunique()
    figure, axes = panels(results.title, len(models), 2, height, sharey=True, sharex=True)
    for row, model in zip(axes, models, strict=True):
        for axis, (metric, title) in zip(row, metrics.items(), strict=True):
            grid = recalls.loc[model, metric].unstack()
            heat_map(axis, grid.to_numpy(), grid.index, grid.columns, 100)
            axis.set_title(f"{model}: {title}", size=9)
    figure.supxlabel("Held-out domain", size=9)
    figure.supylabel("Held-out class", size=9)
    return Plot(
        figure,
        f"Recall (%) when {level:g}% of one cell's images are held out: of that cell on the left, "
        f"and of its domain's other classes on the right. Data: {name_of(amount, ', ')}. A blank "
        "cell was not held out or has no score.",
    )
