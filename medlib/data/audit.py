"""What could make a dataset's scores wrong."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from medlib.data.manifest import SPLITS, UNNAMED, Manifest
from medlib.data.twins import find_twins, twins_of

PAIRS_SHOWN = 8


def with_twins(manifest: Manifest) -> Manifest:
    """Give all copies of an image one `twin` number, which depends on their pixels alone."""
    twins, rows = twins_of(manifest.source), manifest.rows
    twin = rows.digest.groupby(twins.group[rows.position]).transform("min")
    rows = rows.assign(twin=twin, blank=twins.blank[rows.position])
    return replace(manifest, rows=rows, neighbours=twins.neighbours)


@dataclass(frozen=True)
class Audit:
    """Of a manifest that knows its twins, before any leak is dropped."""

    manifest: Manifest

    @cached_property
    def rows(self) -> pd.DataFrame:
        rows = self.manifest.rows
        return rows.assign(stage=rows.split.map({s: k for k, s in enumerate(SPLITS)}))

    @cached_property
    def leaked(self) -> pd.DataFrame:
        """Validation and test images with a twin in training."""
        rows = self.rows
        return rows[(rows.stage > 0) & rows.twin.isin(rows.twin[rows.stage == 0])]

    @cached_property
    def leaked_patients(self) -> list[str]:
        """As each is written, so a patient who is spelt in two ways is listed in both."""
        rows = self.rows[self.rows.group > 0]
        rows = rows[rows.groupby("group").stage.transform("nunique") > 1]
        paths = rows.groupby("patient").path.min()
        return [
            f"the patient of {at}" if name.startswith(UNNAMED) else name
            for name, at in paths.items()
        ]

    @cached_property
    def validated(self) -> pd.DataFrame:
        """Test images with a twin in validation."""
        rows = self.rows
        return rows[(rows.stage == 2) & rows.twin.isin(rows.twin[rows.stage == 1])]

    @cached_property
    def conflicts(self) -> pd.DataFrame:
        """Images that are there under several labels."""
        rows = self.rows[~self.rows.blank]
        return rows[rows.groupby("twin").label.transform("nunique") > 1]

    @cached_property
    def neighbours(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Training images, and the later images that are alike without being their copies."""
        rows, later = (
            self.rows,
            self.rows[(self.rows.stage > 0) & ~self.rows.index.isin(self.leaked.index)],
        )
        twin_at = rows.set_index("position").twin
        pairs = self.manifest.neighbours
        pairs = pairs[np.isin(pairs, rows.position).all(axis=1)]
        ends = twin_at[np.concatenate([pairs, pairs[:, ::-1]]).ravel()].to_numpy().reshape(-1, 2)
        ends = pd.DataFrame(ends, columns=["trained", "twin"])
        later = later.merge(ends[ends.trained.isin(self._training.index)].drop_duplicates("twin"))
        return self._training.loc[later.trained], later

    @cached_property
    def _training(self) -> pd.DataFrame:
        """A training image for each `twin` number."""
        return self.rows[self.rows.stage == 0].drop_duplicates("twin").set_index("twin")

    def pairs(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A few training images and their leaked twins, altered copies before exact ones."""
        training = self.rows[self.rows.stage == 0]
        later = self.leaked.drop_duplicates("twin")
        later = later.iloc[np.argsort(later.digest.isin(training.digest), kind="stable")]
        later = later.head(PAIRS_SHOWN)
        return self._training.loc[later.twin], later

    def repeats(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A few images and their copies in any split, those under another label first."""
        rows = self.rows[~self.rows.blank]
        firsts, later = rows.drop_duplicates("twin").set_index("twin"), rows[rows.twin.duplicated()]
        later = later.iloc[
            np.argsort(later.label.to_numpy() == firsts.label[later.twin].to_numpy(), kind="stable")
        ]
        later = later.drop_duplicates("twin").head(PAIRS_SHOWN)
        return firsts.loc[later.twin], later

    def findings(self) -> list[str]:
        """Counts only: these go into results that get shared."""
        rows, leaked = self.rows, self.leaked
        exact = leaked.digest.isin(rows.digest[rows.stage == 0]).sum()
        counts = {
            "Test images with a twin in training": (leaked.stage == 2).sum(),
            "Validation images with a twin in training": (leaked.stage == 1).sum(),
            "Of those leaked images, with the very same pixels": exact,
            "Test images with a twin in validation": len(self.validated),
            "Patients in several splits": len(self.leaked_patients),
            "Images that repeat another, in any split": rows.twin.duplicated().sum(),
            "Images with a twin under another label": len(self.conflicts),
            "Blank images": rows.blank.sum(),
            "Unreadable files": len(self.manifest.unreadable),
            "Validation and test images that may be slices next to a training image, "
            "which are not dropped": len(self.neighbours[1]),
        }
        notes = [f"{text}: {count:,}." for text, count in counts.items() if count]
        return notes or ["The audit found no twins, shared patients or blank images."]

    def as_json(self) -> dict[str, Any]:
        rows, manifest = self.rows, self.manifest
        repeated = rows[rows.twin.duplicated(keep=False)]
        if manifest.multi_label:
            labels = dict(
                zip(manifest.classes, (manifest.targets == 1).sum(axis=0).tolist(), strict=True)
            )
        else:
            labels = rows.label.value_counts(sort=False).to_dict()
        return {
            "name": manifest.name,
            "images": len(rows),
            "labels": labels,
            "splits": rows.split[rows.split != ""].value_counts().to_dict(),
            "patients": rows.patient[rows.patient != ""].nunique() or None,
            "leaked_images": _paths(self.leaked),
            "test_images_in_validation": _paths(self.validated),
            "leaked_patients": self.leaked_patients,
            "repeated_images": sorted(_paths(same) for _, same in repeated.groupby("twin")),
            "conflicting_labels": _paths(self.conflicts),
            "blank": _paths(rows[rows.blank]),
            "unreadable": list(manifest.unreadable),
            "neighbours": sorted({*zip(*(side.path for side in self.neighbours), strict=True)}),
        }


def shared_images(one: Manifest, other: Manifest) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of `other` that have a twin in `one`, and before them that twin for each."""
    twins, start = find_twins([one.source, other.source]), len(one.source.index)
    ours = one.rows.assign(group=twins.group[one.rows.position])
    theirs = other.rows.assign(group=twins.group[start + other.rows.position])
    theirs = theirs[theirs.group.isin(ours.group) & ~twins.blank[start + theirs.position]]
    return ours.drop_duplicates("group").set_index("group").loc[theirs.group], theirs


def _paths(rows: pd.DataFrame) -> list[str]:
    return sorted(set(rows.path))
