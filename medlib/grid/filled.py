"""What a user is told of a model that fills empty cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from medlib.data.manifest import BLANK_DOMAIN, Manifest, as_written
from medlib.data.selection import Unlabelled
from medlib.errors import listing, plural
from medlib.report.results import Notes, Table
from medlib.spec import Run
from medlib.store import Record

HOW = {
    "moved": "from a cluster among the unlabelled images",
    "predicted": "from the other cells alone",
}
LABEL_FIRST = ["path", "domain", "likely_label", "rank"]


@dataclass(frozen=True)
class Filled:
    manifest: Manifest
    run: Run
    record: Record

    def notes(self) -> Notes:
        cells = [c for c in self.record.diagnostics["cells"] if self._names(c)[1] != BLANK_DOMAIN]
        if not cells:
            return Notes("Every class has training labels in every domain, so no cell was filled.")
        filled = [cell for cell in cells if cell["step"] in HOW]
        headline = f"Filled: {len(filled)} of {plural(len(cells), 'cell')} with no training label."
        lines = [*map(self._of_cell, cells), self._of_rehearsal()]
        tested = self.manifest.counts["test"]
        if untested := [c for c in filled if not tested[c["label"], c["domain"]]]:
            names = listing([" / ".join(self._names(cell)) for cell in untested], 5, "; ")
            lines.append(f"No test image is of {names}, so no test score says how well that works.")
        if len(first := self.label_first()):
            names = listing(first.path[first["rank"] == 1].tolist(), 3)
            lines.append(f"Label first: {names}. A few labels would confirm or refute each cell.")
        return Notes(headline, lines)

    def rehearsal(self) -> Table | None:
        rows = [
            (*self._names(cell), cell["step"], round(100 * cell["recall"]), 100 * cell["cost"])
            for cell in self.record.diagnostics["rehearsal"]
        ]
        names = ["label", "domain", "its mean was", "recall (%)", "cost (points)"]
        caption = (
            "Rehearsal: each labelled cell is hidden and filled in turn, and scored on validation. "
            "The cost is to the mean recall of its domain's other classes."
        )
        return Table(pd.DataFrame(sorted(rows), columns=names).round(1), caption) if rows else None

    def label_first(self) -> pd.DataFrame:
        """For each empty cell, the unlabelled images that are likeliest of it, one a patient."""
        pool = self.run.selection.unlabelled
        if not isinstance(pool, Unlabelled):
            return pd.DataFrame(columns=LABEL_FIRST)
        paths = as_written(pool.manifest.rows).to_numpy()[pool.indices()]
        rows = [
            (paths[row], *self._names(cell)[::-1], rank)
            for cell in self.record.diagnostics["cells"]
            for rank, row in enumerate(cell["likeliest"], 1)
        ]
        return pd.DataFrame(rows, columns=LABEL_FIRST)

    def _names(self, cell: dict) -> tuple[str, str]:
        return self.manifest.classes[cell["label"]], self.manifest.domains[cell["domain"]]

    def _of_cell(self, cell: dict) -> str:
        name = " / ".join(self._names(cell))
        if not cell["is_fillable"]:
            return f"{name} is not filled: no labelled cells link that class to that domain."
        if not cell["is_checked"]:
            return f"{name} is not filled: the domain has no validation image to check a guess on."
        images = plural(cell["unlabelled"], "image" if self.manifest.volumes is None else "slice")
        found = f"The unlabelled ({images}) hold no clear cluster: it may be rare or absent."
        if cell["evidence"] is None:
            found = f"Too few patients are unlabelled ({images}) to seek a cluster."
        elif cell["step"] == "moved":
            found = f"The labelled classes explain only {1 - cell['purity']:.0%} of that cluster."
        if cell["step"] not in HOW:
            return f"{name} is not filled: no rehearsal showed that predicting it pays. {found}"
        return (
            f"{name} is filled {HOW[cell['step']]}. {found} On validation, filling costs the "
            f"domain's other classes {100 * cell['cost']:.1f} points of recall."
        )

    def _of_rehearsal(self) -> str:
        if not (cells := self.record.diagnostics["rehearsal"]):
            return "No labelled cell could be hidden for a rehearsal, so recall is unknown."
        by_step = {step: [c["recall"] for c in cells if c["step"] == step] for step in HOW}
        parts = [
            f"{np.mean(recalls):.0%} of {plural(len(recalls), 'cell')} filled {HOW[step]} "
            f"(the worst, {min(recalls):.0%})"
            for step, recalls in by_step.items()
            if recalls
        ]
        if not parts:
            return (
                f"In a rehearsal on {plural(len(cells), 'labelled cell')}, filling gained little."
            )
        return (
            f"In a rehearsal that hid labelled cells in turn, it recalled {', and '.join(parts)}. "
            "Those images also set its threshold, so expect a little less."
        )
