"""What a reader is told of a grid's plan, and of the gaps that its data leaves."""

from collections.abc import Iterable

import numpy as np

from medlib.errors import listing, plural
from medlib.grid.plan import Plan


def notes_on(plan: Plan, picks_cells: bool) -> list[str]:
    design, manifest = plan.design, plan.design.manifest

    def names(cells: Iterable[int]) -> str:
        return listing([" / ".join(manifest.cell_names(cell)) for cell in cells], 12, "; ")

    notes = [
        f"Models: {listing(list(design.models), 20)}.",
        f"Amounts of data: {listing([str(amount) for amount in design.amounts], 7, '; ')}.",
        f"OOD levels: {listing([str(level) for level in design.ood_levels])}.",
    ]
    if len(design.held_cells) < np.prod(manifest.shape):
        notes.append(f"Held out in turn: {names(design.held_cells)}.")
        if picks_cells:
            notes[-1] += " The preset picks well-filled cells; set cells to 'all' for all."
    if len(untested := np.flatnonzero(manifest.counts["test"] == 0)):
        notes.append(
            f"Not scored, for want of a test image: {plural(len(untested), 'cell')} "
            f"({names(untested)})."
        )
    for amount in design.amounts:
        emptied = np.flatnonzero((amount.train == 0) & (manifest.counts["train"] > 0))
        if len(emptied) and "distribution" not in amount.columns:
            notes.append(
                f"Sampling {amount} leaves no training image, even at level 0, in "
                f"{plural(len(emptied), 'cell')} ({names(emptied)})."
            )
    if small := sorted(
        f"{model} on {' + '.join(manifest.domains[d] for d in domains)} at {amount}"
        for model, amount, domains in plan.too_small
    ):
        notes.append(
            f"Too few images to train at some or all levels, in {plural(len(small), 'case')}: "
            f"{listing(small, 4, '; ')}. Models are compared on the cells that all can score."
        )
    if short := sorted({str(amount) for amount, _ in plan.ran_out}):
        notes.append(
            f"Upsampled specialists get fewer images than the pooled model at "
            f"{listing(short, 8, '; ')}, where these cells run out: "
            f"{names(sorted({cell for _, cell in plan.ran_out}))}."
        )
    return notes
