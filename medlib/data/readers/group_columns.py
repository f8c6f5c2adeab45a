"""Which of a table's columns group its images."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.groups import FEWEST_IDS, coarsest, grouping_of
from medlib.data.readers.spreadsheet import column
from medlib.errors import InputError

NO_COLUMN = "none"
_ID = "(id|ids|uid|uuid|instanceuid|identifier|no|nr|num|number|code|key|name|#)"
_PERSON = "(patient|subject|participant|person|individual|donor|pat|pt|subj)"
_PART = (
    "(lesion|case|study|exam|examination|accession|encounter|visit|admission|series|scan|volume"
    "|video|slide|wsi|specimen|biopsy|nodule|tumou?r|eye|family|group)"
)
PERSON_HEADER = re.compile(f"{_PERSON}s?{_ID}?|{_ID}{_PERSON}|pid|mrn|medicalrecord{_ID}")
# Alone, a word such as `lesion` or `case` may head a diagnosis.
PART_HEADER = re.compile(f"{_PART}{_ID}|{_ID}{_PART}|accession")
ID_WORD = re.compile(f"{_ID}|{_PERSON}|{_PART}|mrn|record|hash|ref")
# These name many patients at once.
SHARED_WORD = re.compile(
    "site|hospital|cent(er|re)|scanner|device|model|protocol|class|label|category|diagnosis|dx|icd"
    "|type|size|width|height|age|date|time|year|fold|slice|frame|instance|rad|reader|annotator"
)


def read_groups(
    table: pd.DataFrame, named: str | None, used: Collection[str], path: Path
) -> tuple[pd.DataFrame, list[str]]:
    """Each row's `patient` as written and its `group`, and the headers that they came from."""
    found = [column(table, named, path, "patient_column")] if named else []
    for pattern, fewest in (PERSON_HEADER, 1), (PART_HEADER, FEWEST_IDS):
        found += [
            values.str.normalize("NFC")
            for header, values in table.items()
            if header not in [*used, *(other.name for other in found)]
            and pattern.fullmatch("".join(_words(header)))
            and values[values != ""].nunique() >= fewest
        ]
    groupings = [(values, grouping_of(values)) for values in found]
    groupings = [(values, numbers) for values, numbers in groupings if numbers.any()]
    rows = pd.DataFrame({"patient": "", "group": np.uint64(0)}, table.index)
    if not groupings:
        return rows, []
    rows["group"] = coarsest([numbers for _, numbers in groupings])
    for place, (values, numbers) in enumerate(groupings):
        names = f"{values.name} " + values if place else values
        rows["patient"] = rows.patient.mask((rows.patient == "") & (numbers > 0), names)
    rows["patient"] = rows.patient.mask(rows.group == 0, "")
    rows["patient"] = rows.patient.groupby(rows.patient.str.casefold()).transform("min")
    return rows, [str(values.name) for values, _ in groupings]


def suspects(table: pd.DataFrame, labels: pd.Series, used: Collection[str]) -> list[str]:
    """The unused columns that look as if they group the images."""
    return [
        str(header)
        for header, values in table.items()
        if header not in used and _looks_like_ids(_words(header), values, labels)
    ]


def doubt(headers: list[str], path: Path) -> InputError:
    return InputError(
        f"{path.name}: the column {' or '.join(map(repr, headers))} looks as if it groups the "
        "images, as a patient or a lesion does, and such a group must not be in both training and "
        f"test. Set patient_column to {headers[0]!r}, or to {NO_COLUMN!r} if no column does that."
    )


def _looks_like_ids(words: list[str], values: pd.Series, labels: pd.Series) -> bool:
    numbers = grouping_of(values)
    rows = pd.DataFrame({"value": numbers, "label": labels})[numbers > 0]
    distinct, repeats = rows.value.nunique(), rows[rows.value.duplicated(keep=False)]
    if repeats.empty or any(map(SHARED_WORD.fullmatch, words)):
        return False
    is_label = distinct == rows.label.nunique() == len(rows.drop_duplicates())
    if distinct < 2 or is_label:
        return False
    if PART_HEADER.fullmatch("".join(words)):
        return True
    if distinct < FEWEST_IDS:
        return False
    # Such as D017, and not 45Y, 512x512 or T2.
    is_coded = values[numbers > 0].str.fullmatch(r"[^\W\d_]+[\w#. -]*\d\d\w*|[\da-f-]{8,}[a-f].*")
    if any(map(ID_WORD.fullmatch, words)) or (is_coded.mean() > 0.9 and distinct >= 2 * FEWEST_IDS):
        return True
    # Under any header: many small groups, whose images nearly always share their label.
    agreeing = (repeats.groupby("value").label.nunique() == 1).to_numpy()
    by_chance = (rows.label.value_counts(normalize=True) ** 2).sum()
    is_fine = distinct >= len(rows) / 20 and len(agreeing) >= 2 * FEWEST_IDS
    return is_fine and agreeing.mean() > max(0.9, (1 + by_chance) / 2)


def _words(header: object) -> list[str]:
    spaced = re.sub("([a-z])([A-Z])", r"\1 \2", str(header))
    return re.findall(r"[^\W_]+|#", spaced.casefold())
