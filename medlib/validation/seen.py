"""Hashes by which a model knows the images and patients that made it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from medlib.data.groups import grouping_of
from medlib.data.manifest import UNNAMED, Manifest


def hashes_of(manifest: Manifest, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Two patients may each have a blank image, so that is nobody's."""
    chosen = manifest.rows.loc[rows]
    patients = np.unique(_patient_hashes(chosen))
    return {"images": np.unique(chosen.digest[~chosen.blank]), "patients": patients[patients > 0]}


def seen_rows(manifest: Manifest, seen: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """For each row, whether the model knows its very `image`, and whether its `patient`."""
    rows = manifest.rows
    found = pd.DataFrame(
        {
            "image": np.isin(rows.digest, seen.get("images", [])),
            "patient": np.isin(_patient_hashes(rows), seen.get("patients", [])).any(axis=0),
        }
    )
    return found if manifest.volumes is None else found.groupby(manifest.volumes).transform("any")


def _patient_hashes(rows: pd.DataFrame) -> np.ndarray:
    """(2, rows). A group may join several IDs under one number, so each ID counts too."""
    named = rows.patient.mask(rows.patient.str.startswith(UNNAMED), "")
    return np.stack([rows.group.to_numpy(np.uint64), grouping_of(named)])
