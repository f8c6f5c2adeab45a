"""Make the splits that a dataset lacks, and remove leaks between them."""

import numpy as np
import pandas as pd

from medlib.data.audit import Audit
from medlib.data.ids import scramble
from medlib.data.manifest import SPLITS, UNNAMED, Manifest, as_written
from medlib.data.selection import Shuffle
from medlib.errors import InputError, listing, plural

VALIDATION_FRACTION, TEST_FRACTION = 0.25, 0.2
# The fewest groups that are cut on their own: with the same cells, or else of the same class.
SMALLEST_CELL_CUT, SMALLEST_CLASS_CUT = 5, 3


def complete_splits(manifest: Manifest) -> Manifest:
    """The made splits are the same for every seed, so all runs share one test set."""
    rows = manifest.rows.assign(split=manifest.rows.split.replace("", "train"))
    manifest, given = manifest.with_rows(rows), set(rows.split)
    if "train" not in given:
        raise InputError(f"{manifest.name} has no image whose split is 'train'.")
    if given == {"train", "validation"}:
        manifest = manifest.with_rows(
            rows.assign(split=rows.split.replace("validation", "test")),
            "There is no test split, so the given validation split is the test set.",
        )
    if len(given) < 3:
        manifest = _cut(manifest, TEST_FRACTION if given == {"train"} else 0)
    if not len(manifest.split_rows["test"]):
        if (distinct := manifest.rows.twin.nunique()) < len(manifest.rows) / 2:
            raise InputError(
                f"{manifest.name} has {len(manifest.rows):,} images, but they are copies of "
                f"{distinct:,}, which is too few to split. `medlib audit` lists them."
            )
        raise InputError(
            f"{manifest.name} is too small to set a test split aside: that takes three patients, "
            "or three images. Add images, or a split column."
        )
    return manifest


def with_validation(manifest: Manifest) -> Manifest:
    return _cut(manifest, 0)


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
    leaked = twinned | ((stage < stage.groupby(rows.group).transform("max")) & (rows.group > 0))
    if not leaked.any():
        return manifest
    found = (
        f"{(leaked & (stage == 0)).sum():,} training and "
        f"{plural((leaked & (stage == 1)).sum(), 'validation image')} that recur in a later split "
        f"({twinned.sum():,} as a twin, {(leaked & ~twinned).sum():,} by patient)"
    )
    if drop:
        shared = np.where(twinned[leaked], "a twin", "its patient")
        return manifest.without(
            leaked, "leak: " + shared + " is in a later split", f"Dropped {found}."
        )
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
    note = "For development: the test split is set aside, and all three are made from the rest."
    manifest = manifest.without(manifest.rows.split == "test", "set aside in development", note)
    return manifest.with_rows(manifest.rows.assign(split="train"))


def cap_test_cells(manifest: Manifest, most: int) -> Manifest:
    """Keep at most `most` test images of each cell, the same ones for every run."""
    if manifest.counts["test"].max() <= most:
        return manifest
    kept = Shuffle(manifest, "test", 0).take(np.full(manifest.shape, most)).indices()
    rows = manifest.rows
    return manifest.without(
        (rows.split == "test") & ~rows.index.isin(kept),
        "over test_images_per_cell",
        f"The test set is cut to {plural(most, 'image')} a cell.",
    )


def split_table(
    manifest: Manifest, used: np.ndarray, folds: np.ndarray | None = None
) -> pd.DataFrame:
    """A row for each image or volume as it was listed: its split, or why it has none.

    `used` says of each of the manifest's rows whether any training of the study reads it.
    """
    rows = manifest.rows.assign(path=as_written(manifest.rows), used=used, fold=folds)
    unused = manifest.unused.assign(split=manifest.unused.why, used=False, fold=None)
    table = pd.concat([part[["line", "path", "split", "fold", "used"]] for part in (rows, unused)])
    # A volume has a row for each slice.
    table = table.groupby(["line", "path"], dropna=False, as_index=False).agg(
        split=("split", "first"), fold=("fold", "first"), used=("used", "any")
    )
    return table.drop(columns="line")


def image_table(manifest: Manifest) -> pd.DataFrame:
    """A row for each image or volume in use, as it was listed and with its whole path."""
    rows = manifest.rows.sort_values("position").drop_duplicates(["line", "path"])
    rows = rows.assign(path=[str(manifest.root / path) for path in rows.path])
    rows["patient"] = rows.patient.mask(rows.patient.str.startswith(UNNAMED), "")
    return rows[["path", "label", "domain", "patient", "split"]].astype(str).reset_index(drop=True)


def _cut(manifest: Manifest, test_fraction: float) -> Manifest:
    """Move a share of each stratum's training groups to test, and of the rest to validation.

    Groups stand in the order of their own hashes. Test takes from one end and validation from the
    other, so a group that comes or goes moves only its stratum's two at the borders.
    """
    training = manifest.split_rows["train"]
    units = scramble(manifest.units[training])
    strata = _strata(manifest, units, manifest.cells[training])
    rank, size = strata.groupby(strata).cumcount(), strata.groupby(strata).transform("size")
    tested = np.floor(size * test_fraction + 0.5)
    validated = np.floor((size - tested) * VALIDATION_FRACTION + 0.5)
    chosen = {"test": rank < tested, "validation": rank >= size - validated}
    splits, notes = manifest.rows.split.copy(), []
    how = "per cell and by patient" if manifest.rows.group.any() else "per cell"
    for split in ["test", "validation"] if test_fraction else ["validation"]:
        moved = training[np.isin(units, strata.index[chosen[split]])]
        splits[moved] = split
        notes.append(
            f"A {split} split of {plural(len(moved), 'image')} was cut from training, {how}."
        )
    return manifest.with_rows(manifest.rows.assign(split=splits), *notes)


def _strata(manifest: Manifest, units: np.ndarray, cells: np.ndarray) -> pd.Series:
    """A number for each unit that may leave training, in ascending order of unit.

    Units with the same cells are cut together. Where those are few, rounding would keep rare kinds
    of image out of a split, so they join their rarest class, and the smallest classes join up.
    """
    pairs = pd.DataFrame({"unit": units, "cell": cells}).drop_duplicates()
    pairs["label"] = pairs.cell // len(manifest.domains)
    # Only a class's order of magnitude counts, which one row rarely changes.
    pairs["rarity"] = np.log2(pairs.groupby("label").unit.transform("nunique")).astype(int)
    pairs["code"] = scramble(pairs.cell.to_numpy())
    by_unit = pairs.sort_values(["rarity", "label"]).groupby("unit")
    kinds, labels = by_unit.code.sum().rank(method="dense"), by_unit.label.first()
    strata = kinds.where(kinds.groupby(kinds).transform("size") >= SMALLEST_CELL_CUT, -1 - labels)
    strata = strata.where(strata.groupby(strata).transform("size") >= SMALLEST_CLASS_CUT, 0)
    stays = pd.Series(units).value_counts().reindex(strata.index) > len(units) / 2
    if not manifest.multi_label:
        # A class with no stratum of its own keeps a unit in training.
        stays |= (strata == 0).groupby(labels).transform("all") & ~labels.duplicated()
    return strata[~stays]
