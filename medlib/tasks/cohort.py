"""Seen and unseen patients (Med-VTAB, section 6.3)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from medlib.data.ids import scramble
from medlib.data.manifest import Manifest

# Of each seen patient's images.
TEST_SHARE, VALIDATION_SHARE = 0.25, 0.2


@dataclass(frozen=True)
class Cohort:
    """Patients in one fixed order. The first ones are seen and the last ones unseen, so larger
    groups contain smaller ones.

    For each row: its patient's `place`, the `role` that it has if that patient is seen, and its
    `depth` from 0 to 1 among that patient's images of its label and role.
    """

    size: int
    rows: pd.DataFrame

    @classmethod
    def of(cls, manifest: Manifest, size: int) -> Cohort:
        """Rows with no patient, and all but the first copy of an image, take no part."""
        rows = manifest.rows.assign(unit=scramble(manifest.rows.group.to_numpy()))
        rows = rows[rows.patient != ""].drop_duplicates("twin")
        # Patients with the same labels are spread evenly, so that every group has the same mix.
        kinds = rows.groupby("unit").label.agg(lambda labels: str(sorted(set(labels))))
        order = _spread(kinds).sort_values(kind="stable").index
        rows["place"] = rows.unit.map(pd.Series(range(len(order)), order))
        rows = rows[rows.place < size]
        # A random start for each patient keeps the shares right where patients have few images.
        groups = rows.unit.astype(str) + rows.label.astype(str)
        spot = (_spread(groups) + rows.unit / 2**64) % 1
        held = [spot < TEST_SHARE, spot < TEST_SHARE + VALIDATION_SHARE]
        rows["role"] = np.select(held, ["test", "validation"], "train")
        rows["depth"] = (_spread(groups + rows.role) + scramble(rows.unit.to_numpy()) / 2**64) % 1
        return cls(size, rows[["place", "role", "depth"]])

    def seen(self, patients: int, role: str, images: int | None = None) -> np.ndarray:
        """The first patients' rows of a role, thinned to `images` so as to keep every patient."""
        rows = self.rows[(self.rows.place < patients) & (self.rows.role == role)]
        rows = rows.sort_values("depth", kind="stable")
        return np.sort(rows.index[np.argsort(rows.place.duplicated(), kind="stable")][:images])

    def unseen(self, patients: int, share: float = 1) -> np.ndarray:
        """That share of the last patients' rows, and at least one of each patient."""
        rows = self.rows[self.rows.place >= self.size - patients]
        first = rows.depth == rows.groupby("place").depth.transform("min")
        return rows.index[first | (rows.depth < share)].to_numpy()


def _spread(groups: pd.Series) -> pd.Series:
    """Evenly spaced numbers in (0, 1) for the members of each group."""
    members = groups.groupby(groups)
    return (members.cumcount() + 0.5) / members.transform("size")
