"""Make the splits that a dataset lacks, and remove leaks between them."""

import numpy as np
import pandas as pd

from medlib.data.audit import Audit
from medlib.data.manifest import SPLITS, Manifest, scramble
from medlib.data.selection import Shuffle
from medlib.errors import InputError, listing, plural

VALIDATION_FRACTION, TEST_FRACTION = 0.25, 0.2
SMALLEST_OWN_CUT = 5


def complete_splits(manifest: Manifest) -> Manifest:
    """The made splits are the same for every seed, so all runs share one test set."""
    rows = manifest.rows
    manifest = manifest.with_rows(rows.assign(split=rows.split.replace("", "train")))
    given = set(manifest.rows.split)
    if "train" not in given:
        raise InputError(f"{manifest.name} has no image whose split is 'train'.")
    if given == {"train", "validation"}:
        manifest = manifest.with_rows(
            rows.assign(split=rows.split.replace("validation", "test")),
            "There is no test split, so the given validation split is the test set.",
        )
    elif given == {"train"}:
        manifest = _cut(manifest, "test", TEST_FRACTION)
    if len(given) < 3:
        manifest = _cut(manifest, "validation", VALIDATION_FRACTION)
    if not len(manifest.split_rows["test"]):
        raise InputError(
            f"{manifest.name} is too small to set a test split aside: that takes three patients, "
            "or three images. Add images, or a split column."
        )
    return manifest


def settle_splits(manifest: Manifest, drop_leaks: bool) -> tuple[Manifest, Audit]:
    """The splits that a study uses, and the audit of them before any leak was dropped."""
    audit = Audit(complete_splits(manifest))
    audited = audit.manifest.with_rows(audit.manifest.rows, *audit.findings())
    return note_missing_classes(handle_leaks(audited, drop_leaks)), audit


def handle_leaks(manifest: Manifest, drop: bool) -> Manifest:
    """A leak is an image whose twin or patient recurs in a later split. Test is never thinned."""
    rows = manifest.rows
    stage = rows.split.map({split: number for number, split in enumerate(SPLITS)})
    twinned = stage < stage.groupby(rows.twin).transform("max")
    if rows.volume.any():
        # Where one slice recurs, it is the same scan.
        twinned |= (twinned & ~rows.blank).groupby(manifest.volumes).transform("any")
    leaked = twinned | (stage < stage.groupby(manifest.units).transform("max"))
    if not leaked.any():
        return manifest
    found = (
        f"{(leaked & (stage == 0)).sum():,} training and "
        f"{plural((leaked & (stage == 1)).sum(), 'validation image')} that recur in a later split "
        f"({twinned.sum():,} as a twin, {(leaked & ~twinned).sum():,} by patient)"
    )
    if drop:
        return manifest.with_rows(rows[~leaked], f"Dropped {found}.")
    return manifest.with_rows(rows, f"Kept {found}, so scores may be too high.")


def note_missing_classes(manifest: Manifest) -> Manifest:
    """A class that a split lacks may be rare, or misspelt there."""
    notes = []
    for split, rows in manifest.split_rows.items():
        targets = manifest.targets[rows]
        present = np.flatnonzero((targets == 1).any(axis=0)) if manifest.multi_label else targets
        if missing := np.delete(manifest.classes, present).tolist():
            notes.append(f"The {split} split has no image of: {listing(missing)}.")
    return manifest.with_rows(manifest.rows, *notes)


def for_development(manifest: Manifest) -> Manifest:
    """Without the test rows, so that splitting it again gives a set to develop a method on."""
    rows = manifest.rows[manifest.rows.split != "test"]
    note = "For development: the test split is set aside, and all three are made from the rest."
    return manifest.with_rows(rows.assign(split="train"), note)


def cap_test_cells(manifest: Manifest, most: int) -> Manifest:
    """Keep at most `most` test images of each cell, the same ones for every run."""
    if manifest.counts["test"].max() <= most:
        return manifest
    kept = Shuffle(manifest, "test", 0).take(np.full(manifest.shape, most)).indices()
    rows = manifest.rows
    return manifest.with_rows(
        rows[(rows.split != "test") | rows.index.isin(kept)],
        f"The test set is cut to {plural(most, 'image')} a cell.",
    )


def _cut(manifest: Manifest, split: str, fraction: float) -> Manifest:
    """Move `fraction` of each cell's training patients to `split`."""
    training = manifest.split_rows["train"]
    cells = manifest.cells[training]
    images = pd.DataFrame(
        {
            "unit": scramble(manifest.units[training]),
            "cell": cells,
            "size": np.bincount(cells)[cells],
        }
    )
    # A patient who spans cells counts towards the smallest, where they matter most.
    units = (
        images.sort_values(["size", "cell"]).drop_duplicates("unit").sort_values(["cell", "unit"])
    )
    if not manifest.multi_label:
        # A class's only patient stays in training.
        units = units[(units.cell // len(manifest.domains)).duplicated(keep=False)]
    # Small cells are cut as one, or rounding would keep rare kinds of image out of the split.
    small = units.groupby("cell").unit.transform("size") < SMALLEST_OWN_CUT
    rank = units.groupby(units.cell.mask(small, -1)).cumcount()
    share = np.floor(units.groupby("cell").unit.transform("size") * fraction + 0.5)
    steps_up = np.floor((rank + 1) * fraction + 0.5) > np.floor(rank * fraction + 0.5)
    chosen = units.unit[np.where(small, steps_up, rank < share)]
    moved = training[images.unit.isin(chosen)]
    rows = manifest.rows.assign(
        split=manifest.rows.split.mask(manifest.rows.index.isin(moved), split)
    )
    how = "per cell and by patient" if (rows.patient != "").any() else "per cell"
    return manifest.with_rows(
        rows, f"A {split} split of {plural(len(moved), 'image')} was cut from training, {how}."
    )
