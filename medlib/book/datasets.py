"""The datasets' declarations as a table and a figure."""

from collections.abc import Collection

import pandas as pd

from medlib.data.readers import catalogue
from medlib.report.results import Table
from medlib.report.style import SERIES_COLOURS, Plot, panels, styled


def overview(present: Collection[str]) -> Table:
    """Med-VTAB's Table 10, with what is wrong in it."""
    rows = [
        {
            "dataset": d.name,
            "organ": d.organ,
            "modality": d.modality,
            "images in the paper": f"{d.paper_images:,}" if d.paper_images else "",
            "here": "yes" if d.name in present else "no",
            "correction": d.paper_error,
        }
        for d in catalogue.datasets().values()
    ]
    return Table(pd.DataFrame(rows), "Med-VTAB's datasets, and which of them this study has.")


@styled
def diversity() -> Plot:
    """Med-VTAB's Figure 2."""
    table = pd.DataFrame(map(vars, catalogue.datasets().values()))
    title = f"Med-VTAB, by the paper's own counts: {table.paper_images.sum():,} images"
    figure, [axes] = panels(title, 1, 2, 2.6)
    for axis, kind in zip(axes, ("organ", "modality"), strict=True):
        sizes = table.groupby(kind).paper_images.sum().sort_values() / 1000
        axis.bar_label(axis.barh(sizes.index, sizes, color=SERIES_COLOURS[0]), fmt=" {:,.0f}")
        axis.set(title=f"By {kind}", xlabel="Thousands of images")
        axis.margins(x=0.15)
    return Plot(figure, "The benchmark by organ and by modality. Table 10 corrects these counts.")
