"""Folds for cross-validation: each is a manifest with the same rows and other splits."""

import warnings

import numpy as np

from medlib.data.ids import scramble
from medlib.data.manifest import BLANK_DOMAIN, Manifest
from medlib.data.splits import with_validation
from medlib.errors import InputError, listing, plural

BY_DOMAIN = "domain"


def fold_of_rows(manifest: Manifest, folds: int | str) -> np.ndarray:
    """Each row's fold, as text: a number from 1, or its domain."""
    if isinstance(folds, int):
        return (1 + _stratified(manifest, folds)).astype(str)
    if len(set(manifest.domains) - {""}) < 2:
        raise InputError("folds: to leave each domain out, the data needs two domains or more.")
    if blank := manifest.rows.domain.isin(["", BLANK_DOMAIN]).sum():
        raise InputError(f"folds: the domain is blank for {plural(blank, 'image')}.")
    return manifest.rows.domain.to_numpy(str)


def fold_manifest(manifest: Manifest, tested: np.ndarray, name: str) -> Manifest:
    """Validation is cut from the other rows, so no tested image or label has a part in it.

    A patient who was seen at two sites is left out of the training for each.
    """
    linked = np.isin(manifest.units, manifest.units[tested])
    splits = np.select([tested, linked], ["test", "left out"], "train")
    for where, split in {"has": "test", "leaves the others with": "train"}.items():
        if len(labels := sorted(set(manifest.rows.label[splits == split]))) < 2:
            found = f"one class only, {listing(labels)}" if labels else "no image"
            raise InputError(
                f"folds: {name} {where} {found}, and a score needs two classes. "
                "Join it with another site or drop it, or use fewer folds."
            )
    return with_validation(manifest.with_rows(manifest.rows.assign(split=splits)))


def _stratified(manifest: Manifest, count: int) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import

    # The splitter takes equal groups in the order of their numbers, so these are its shuffle.
    units, labels = scramble(manifest.units), manifest.rows.label.cat.codes.to_numpy()
    if count > (patients := len(np.unique(units))):
        kind = "patients" if manifest.rows.group.any() else "distinct images"
        raise InputError(f"folds: {count} folds need as many {kind}, and there are {patients}.")
    if count > (most := np.bincount(labels).max()):
        raise InputError(f"folds: {count} is too many, since the largest class has {most} images.")
    folds = np.zeros(len(units), int)
    with warnings.catch_warnings(action="ignore"):  # of a rare class, which the page names
        for fold, (_, rows) in enumerate(StratifiedGroupKFold(count).split(units, labels, units)):
            folds[rows] = fold
    return folds
