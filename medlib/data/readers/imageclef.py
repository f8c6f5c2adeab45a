"""ImageCLEFmedical Caption (2022, 2023) and ROCOv2, filtered to an organ × modality grid."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from medlib.data.assembly import manifest_of_files
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers.spreadsheet import column, read_cells
from medlib.errors import InputError, listing, plural, suggest

# A name with the UMLS concepts that count as it. With none, the name is looked up.
Concepts = Mapping[str, Sequence[str]]

ORGANS: Concepts = {
    "pelvis": ["C0030797"],
    "vertebral column": ["C0037949"],
    "lung": ["C0024109"],
    "urinary bladder": ["C0005682"],
    "right ventricle": ["C0225883"],
    "stomach": ["C0038351", "C3714551"],
    "pulmonary artery": ["C0034052"],
    "left anterior descending artery": ["C0226032"],
    "left kidney": ["C0227614"],
}
MODALITIES: Concepts = {
    "CT": ["C0040405"],
    "X-ray": ["C1306645"],
    "MRI": ["C0024485"],
    "US": ["C0041618"],
    "angiogram": ["C0002978"],
    "PET": ["C0032743"],
}
CONCEPT_ID = r"C\d{7}"
SPLITS = {"train": "train", "valid": "validation", "test": "test"}
CONCEPT_FILES = {
    "ImageCLEFmedical Caption 2022": "*concept_detection_{split}.csv",
    "ImageCLEFmedical Caption 2023": "*concept_detection_{split}_labels.csv",
    "ROCOv2": "{split}_concepts.csv",
}
# Each has concept IDs under this header, and their names in the next column.
NAME_FILES = {"concepts.csv": "concept", "cui_mapping.csv": "CUI"}

HOW_TO_GET = """\
ImageCLEFmedical Caption cannot be downloaded for you. Register for the task at
https://www.imageclef.org/2022/medical/caption (or /2023/) and sign its user agreement, or take
its open successor ROCOv2 from https://zenodo.org/records/10821435. Unpack one release in a
folder, and give that folder as data:
  2022    ImageCLEFmedCaption_2022_concept_detection_{train,valid}.csv
  2023    ImageCLEFmedical_Caption_2023_concept_detection_{train,valid}_labels.csv
  ROCOv2  {train,valid,test}_concepts.csv
with each split's images beside them, as train/<ID>.jpg or train_images/<ID>.jpg, and so on."""


@dataclass(frozen=True)
class Filtered:
    """`rows` has the `id`, `label` and `domain` of each image kept, by its row in the file."""

    rows: pd.DataFrame
    no_organ: int
    no_modality: int
    several: int


def releases(folder: Path) -> list[str]:
    return [
        name
        for name, pattern in CONCEPT_FILES.items()
        if any(_files(folder, pattern, split) for split in SPLITS)
    ]


def ask_for_it(cache: PixelCache) -> Manifest:
    raise InputError(f"data is not set.\n{HOW_TO_GET}")


def read_imageclef(
    folder: Path, organs: Concepts | None, modalities: Concepts | None, cache: PixelCache
) -> Manifest:
    release, *others = releases(folder)
    if others:
        raise InputError(f"{folder} mixes {release} with {listing(others)}. Keep one in a folder.")
    organs = _resolve("organs", organs or ORGANS, ORGANS, folder)
    modalities = _resolve("modalities", modalities or MODALITIES, MODALITIES, folder)
    parts, tables = [], []
    for split in SPLITS:
        files = _files(folder, CONCEPT_FILES[release], split)
        if not files and split == "test":
            continue
        if len(files) != 1:
            wanted = CONCEPT_FILES[release].format(split=split)
            raise InputError(f"{folder} needs one {wanted}, and has {len(files)}.\n{HOW_TO_GET}")
        parts.append(part := filter_concepts(files[0], organs, modalities))
        names, origin = part.rows.id, f"{files[0].name}, row " + part.rows.index.astype(str)
        found = _images(folder, split)
        paths = pd.Series([found.get(n, f"{split}/{n}.jpg") for n in names], names.index, str)
        tables.append(
            part.rows.assign(split=SPLITS[split], path=paths, origin=origin + ": " + paths)
        )

    rows = pd.concat(tables, ignore_index=True)
    if rows.empty:
        raise InputError(f"No image of {release} has exactly one of the organs and one modality.")
    notes = [
        f"Left out: {plural(sum(part.no_organ for part in parts), 'image')} with none of the "
        f"organs, {sum(part.no_modality for part in parts):,} with an organ but a blank modality, "
        f"and {sum(part.several for part in parts):,} with several organs or modalities."
    ]
    if unmatched := [n for n in [*organs, *modalities] if n not in {*rows.label, *rows.domain}]:
        notes.append(f"No image is kept for: {listing(unmatched, 30)}.")
    return manifest_of_files(release, folder, rows, cache, notes)


def filter_concepts(path: Path, organs: Concepts, modalities: Concepts) -> Filtered:
    """Keep the images that have exactly one of the organs and exactly one of the modalities."""
    table = read_cells(path, "ID")
    concepts = column(table, "CUIs", path).str.upper().str.findall(CONCEPT_ID).explode()

    def matches(wanted: Concepts) -> tuple[pd.Series, pd.Series]:
        names = concepts.map({cui: name for name, cuis in wanted.items() for cui in cuis})
        return names.groupby(level=0).first(), names.groupby(level=0).nunique()

    (label, organ_count), (domain, modality_count) = matches(organs), matches(modalities)
    rows = pd.DataFrame({"id": column(table, "ID", path), "label": label, "domain": domain})
    kept = (organ_count == 1) & (modality_count == 1)
    no_organ, no_modality = organ_count == 0, (organ_count > 0) & (modality_count == 0)
    return Filtered(
        rows[kept], no_organ.sum(), no_modality.sum(), (~(kept | no_organ | no_modality)).sum()
    )


def _resolve(parameter: str, wanted: Concepts, paper: Concepts, folder: Path) -> Concepts:
    """A bare entry is a concept's ID, one of the paper's names, or a name in the release."""
    known = {name.casefold(): cuis for name, cuis in paper.items()}
    if any(not cuis and name.casefold() not in known for name, cuis in wanted.items()):
        known = _release_names(folder) | known
    resolved = {}
    for name, cuis in wanted.items():
        found = cuis or ([name] if re.fullmatch(CONCEPT_ID, name) else known.get(name.casefold()))
        if not found:
            raise InputError(f"{parameter}: no concept is named {name!r}. {suggest(name, known)}")
        if odd := [cui for cui in found if not re.fullmatch(CONCEPT_ID, cui)]:
            raise InputError(f"{parameter}: {odd[0]!r} is not a concept ID such as C0030797.")
        resolved[name] = found
    every = [cui for cuis in resolved.values() for cui in set(cuis)]
    if twice := sorted({cui for cui in every if every.count(cui) > 1}):
        raise InputError(f"{parameter}: {listing(twice)} is given under two names.")
    return resolved


def _release_names(folder: Path) -> dict[str, Sequence[str]]:
    names: dict[str, list[str]] = {}
    for filename, id_header in NAME_FILES.items():
        for path in (*folder.glob(filename), *folder.glob(f"*[0-9a-f]_{filename}")):
            for cui, name, *_ in read_cells(path, id_header).to_numpy():
                names.setdefault(name.casefold(), []).append(cui)
    return dict(names)


def _files(folder: Path, pattern: str, split: str) -> list[Path]:
    return [p for p in folder.glob(pattern.format(split=split)) if not p.name.startswith(".")]


def _images(folder: Path, split: str) -> dict[str, str]:
    """Archives often unpack into a folder inside the folder."""
    places = folder / split, folder / f"{split}_images"
    return {
        path.stem: str(path.relative_to(folder))
        for place in places
        for path in place.rglob("*.jpg")
    }
