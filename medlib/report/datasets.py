"""The datasets' declarations as a table, a figure and cards."""

from collections.abc import Collection

import pandas as pd

from medlib.data import catalogue, medmnist
from medlib.report.results import Table
from medlib.report.style import SERIES_COLOURS, Plot, panels, styled

CHECKED = {
    "images": "Real images",
    "labels": "Real labels only",
    "neither": "Neither real images nor real labels",
}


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


def cards() -> str:
    """The book's page of datasets, as Markdown."""
    page = [
        "# The datasets",
        "Give a dataset's folder as `data`, or give `medvtab_tables` a folder of such folders. A "
        "dataset is known by its files, whatever its folder is called. Every reader is tested on a "
        "miniature tree, and each card says what real data it has seen.",
        "## Med-VTAB",
    ]
    for d in catalogue.datasets().values():
        facts = {
            "Source": d.source,
            "Licence": d.licence,
            "Task": d.task,
            "Metric": "AUROC" if d.modality == "X-ray" else "Accuracy",
            "Patient": d.patient,
            "Where the paper is wrong": d.paper_error,
            "Checked on": CHECKED[d.checked],
        }
        lines = "\n".join(f"- **{name}:** {fact}." for name, fact in facts.items() if fact)
        page += [f"### {d.name}", lines, f"```text\n{d.tree}\n```"]
    page += [
        "## MedMNIST",
        "Give a set's name, such as `pathmnist`, to download it from the publishers (Yang et al., "
        "MedMNIST v2), or give its npz file. None names its patients.",
    ]
    lines = "| Name | Classes | Images | Metric | Licence | Checked on |\n|---|---|---|---|---|---|"
    for flag, info in medmnist.flat_sets().items():
        cells = (
            f"`{flag}`",
            f"{len(info['label'])}{', several an image' * ('multi-label' in info['task'])}",
            f"{sum(info['n_samples'].values()):,}",
            "AUROC" if flag in medmnist.X_RAY_SETS else "Accuracy",
            info["license"],
            CHECKED["images" if flag in ("breastmnist", "retinamnist") else "neither"],
        )
        lines += f"\n| {' | '.join(cells)} |"
    return "\n\n".join([*page, lines])
