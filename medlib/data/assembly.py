"""From a reader's rows and their decoded pixels to a manifest."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.groups import FEWEST_IDS, coarsest, grouping_of
from medlib.data.manifest import UNNAMED, UNUSED, Facts, Manifest, in_order
from medlib.data.pixels import PixelCache, Pixels
from medlib.data.readers.volumes import DEFAULT_SLICES, evenly
from medlib.data.shards import INDEX, VIEW_NAMES
from medlib.errors import plural
from medlib.recipe import Preprocessing


def manifest_of(
    name: str, rows: pd.DataFrame, pixels: Pixels, notes: Sequence[str] = ()
) -> Manifest:
    """`rows` has a row for each of `pixels`' sources. Only `label` is required."""
    index, given = pixels.index, rows.iloc[pixels.index["source"]].reset_index(drop=True)
    texts = ["label", "domain", "patient", "split", "path", "written"]
    rows = given.reindex(columns=texts, fill_value="")
    for position, inner in pixels.inner_paths.items():
        rows.loc[position, ["path", "written"]] = f"{rows.path[position]}/{inner}", ""
    rows = rows.assign(
        position=np.arange(len(rows)),
        line=given.get("line", index["source"]),
        group=given["group"] if "group" in given else grouping_of(rows.patient),
        digest=index["digest"][:, 0],
        digest_rest=index["digest"][:, 1],
        twin=index["digest"][:, 0],
        blank=False,
        view=pd.Categorical.from_codes(index["view"], VIEW_NAMES),
        volume=index["volume"],
    )
    if "volume" in given:
        rows["volume"] = rows.digest.groupby(given.volume).transform("sum")
    rows["patient"] = rows.patient.mask(rows.group == 0, "")
    if kind := _dicom_grouping(index):
        if not rows.group.all():
            notes = [*notes, f"Where no patient is given, DICOM's {kind} IDs group the images."]
        rows = _grouped_by(rows, kind, index[kind])
    if rows.volume.any():
        rows = _grouped_by(rows, "volume", rows.volume.to_numpy())
        count = plural(rows.volume[rows.volume > 0].nunique(), "volume")
        notes = [*notes, f"Slices come from {count}, each split and scored as a whole."]
    return Manifest(name, in_order(rows), pixels, tuple(notes))


def manifest_of_files(
    name: str, root: Path, rows: pd.DataFrame, cache: PixelCache, notes: Sequence[str] = ()
) -> Manifest:
    """`rows.path` is absolute or under `root`. `origin` may say where it was listed, `box` what
    to crop, and `volume` which ready-made slices belong together, in order.
    """
    rows = rows if "line" in rows else rows.assign(line=range(len(rows)))
    taken = np.arange(len(rows))
    if "volume" in rows:
        count = cache.preprocessing.slices or DEFAULT_SLICES
        slices = rows.groupby("volume").indices.values()
        taken = np.concatenate([at[evenly(len(at), count)] for at in slices])
    listed, rows = rows, rows.iloc[taken]
    paths = rows.path.tolist()
    pixels = cache.of_files(
        [p if os.path.isabs(p) else f"{root}{os.sep}{p}" for p in paths],  # noqa: PTH117
        rows.origin.tolist() if "origin" in rows else paths,
        rows.box.tolist() if "box" in rows else None,
    )
    manifest = manifest_of(name, rows, pixels, notes)
    spare = listed.iloc[np.delete(np.arange(len(listed)), taken)]
    manifest = manifest.accounting_for(spare, "not among the slices taken of its volume")
    if pixels.skipped:
        lines = rows.line.tolist()
        skipped = [(f"{paths[at]}/{file}", lines[at], why) for at, file, why in pixels.skipped]
        files = pd.DataFrame(skipped, columns=UNUSED)
        note = f"Left out of DICOM folders: {plural(len(files), 'file')}. See splits.csv."
        manifest = manifest.accounting_for(files, files.why, note)
    patients = manifest.rows.patient
    lone_volumes = patients[patients.str.startswith(f"{UNNAMED}volume")].nunique()
    unknown = {"image": (patients == "").sum(), "volume": lone_volumes}
    counts = " and ".join(plural(count, kind) for kind, count in unknown.items() if count)
    note = f"With no known patient, so each counted as its own: {counts}."
    return replace(
        manifest,
        root=root.absolute(),
        notes=(*manifest.notes, note) if counts else manifest.notes,
        unreadable={paths[source]: why for source, why in pixels.problems.items()},
    )


def manifest_of_facts(name: str, facts: Facts) -> Manifest:
    """With no images behind it."""
    labels, domains, counts = facts["labels"], facts["domains"], facts["counts"]
    cells = pd.MultiIndex.from_product(
        [counts, labels, domains], names=["split", "label", "domain"]
    )
    rows = cells.repeat(np.ravel(list(counts.values()))).to_frame(index=False)
    index = np.zeros(len(rows), INDEX)
    index["source"] = range(len(rows))
    manifest = manifest_of(name, rows, Pixels(Path(), index, Preprocessing(), {}))
    kinds = {"label": pd.CategoricalDtype(labels), "domain": pd.CategoricalDtype(domains)}
    return manifest.with_rows(manifest.rows.astype(kinds))


def has_dicom_groups(manifest: Manifest) -> bool:
    return _dicom_grouping(manifest.source.index) is not None


def _dicom_grouping(index: np.ndarray) -> str | None:
    """An anonymiser that gives everyone one ID has named nobody, but may have kept the studies."""
    counts = {kind: np.count_nonzero(np.unique(index[kind])) for kind in ("patient", "study")}
    enough = (kind for fewest in (FEWEST_IDS, 3) for kind in counts if counts[kind] >= fewest)
    return next(enough, None)


def _grouped_by(rows: pd.DataFrame, kind: str, numbers: np.ndarray) -> pd.DataFrame:
    """Join the groups that share a number. A row with no patient is named for its own."""
    groups = coarsest([rows.group.to_numpy(), numbers], of_people=2)
    named = rows.patient.mask(rows.patient == "").groupby(groups).transform("first")
    coded = pd.Series([f"{UNNAMED}{kind} {group:016x}" if group else "" for group in groups])
    patients = rows.patient.mask(rows.patient == "", named.fillna(coded))
    return rows.assign(group=groups, patient=patients)
