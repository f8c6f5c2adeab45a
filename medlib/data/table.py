"""A user's own table of images, as people save and type it."""

import csv
import io
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from medlib.data.manifest import LABEL_SEPARATOR, Manifest
from medlib.data.pixels import PixelCache
from medlib.errors import InputError, listing, plural, suggest

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
FLAG_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# Missing such a column would let one patient into training and test.
PATIENT_HEADERS = ("patient", "patientid", "subject", "subjectid")


@dataclass(frozen=True)
class Columns:
    """Headers that differ from `label`, `domain` and `patient`, or from the study's `usual` two.

    A grid needs a domain for each image. A task does not, and its images may have several labels:
    joined by `|` in one column, or as several columns of 0 and 1.
    """

    label: str | tuple[str, ...] | None = None
    domain: str | None = None
    patient: str | None = None
    usual: tuple[str, str] = field(default=("label", "domain"), compare=False)
    for_grid: bool = field(default=True, compare=False)


def read_table(path: Path, columns: Columns, cache: PixelCache) -> Manifest:
    """Image paths are relative to the table. Rows are numbered as in a spreadsheet."""
    table = read_cells(path, "path")
    if table.empty:
        raise InputError(f"{path.name} has no rows below its header.")
    headers = [_plain(header) for header in table.columns]
    label, domain = (
        usual if name not in headers and usual in headers else name
        for name, usual in zip(("label", "domain"), columns.usual, strict=True)
    )
    rows = pd.DataFrame({"path": _filled(column(table, "path", path), "path", path)})
    rows["path"] = rows.path.str.replace("\\", "/")
    rows["label"], multi_label = _labels(table, columns.label or label, columns.for_grid, path)
    distinct = rows.drop_duplicates(["path", "label"])
    if len(clash := distinct[distinct.duplicated("path")]):
        raise InputError(
            f"{path.name}, row {clash.index[0]}: {clash.path.iloc[0]} is listed again under "
            f"another label. Write several labels in one row, as a{LABEL_SEPARATOR}b."
        )
    notes = ["An image may have several labels."] if multi_label else []
    if columns.for_grid or columns.domain or domain in headers:
        rows["domain"] = column(table, columns.domain or domain, path, "domain_column")
        _refuse_two_spellings(rows.domain, path)
        if not columns.for_grid:
            rows["domain"] = rows.domain.replace("", "(blank)")
        elif (blank := rows.domain == "").any():
            notes.append(f"Left out: {plural(blank.sum(), 'image')} whose domain is blank.")
            rows = rows[~blank].copy()
    if rows.empty:
        raise InputError(f"{path.name} lists no image with a domain.")
    if "split" in headers:
        rows["split"] = _splits(column(table, "split", path), path)
    if patient := columns.patient or next((h for h in PATIENT_HEADERS if h in headers), None):
        rows["patient"] = column(table, patient, path, "patient_column")
        if unknown := (rows.patient == "").sum():
            notes.append(
                f"With no patient, and each counted as its own: {plural(unknown, 'image')}."
            )
    else:
        notes.append("The table names no patients, so each image counts as its own patient.")
    pixels = cache.of_files(
        [path.parent / Path(image).expanduser() for image in rows.path],
        [f"{path.name}, row {row}: {image}" for row, image in rows.path.items()],
    )
    manifest = Manifest.of(f"{path.absolute().parent.name}/{path.name}", rows, pixels, tuple(notes))
    return replace(manifest, multi_label=multi_label)


def read_cells(path: Path, known_header: str) -> pd.DataFrame:
    """Every cell as stripped text, by row number, below the first row with `known_header`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    delimiter, start = _find_header(text, known_header, path)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        header, *records = [[cell.strip() for cell in record] for record in reader][start:]
    except csv.Error as error:
        raise InputError(f"{path.name}, line {reader.line_num}: {error}.") from None
    width = len(header)
    rows = {}
    for row, cells in enumerate(records, start + 2):
        if any(cells[width:]):
            raise InputError(
                f"{path.name}, row {row}: more cells than headers. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
        if any(cells):
            rows[row] = (cells + [""] * width)[:width]
    return pd.DataFrame(list(rows.values()), list(rows), header, dtype=str)


def _find_header(text: str, known_header: str, path: Path) -> tuple[str, int]:
    """The delimiter and the number of rows above the header."""
    lines = text.split("\n", 50)[:50]
    for start, line in enumerate(lines):
        for delimiter in ",;\t|":
            if _plain(known_header) in map(_plain, line.split(delimiter)) and delimiter in line:
                return delimiter, start
    raise InputError(
        f"{path.name} has no header row with a {known_header!r} column and others beside it. "
        f"It starts with: {lines[0][:100]!r}"
    )


def _plain(header: str) -> str:
    return re.sub(r'[\s_"-]', "", header).casefold()


def column(table: pd.DataFrame, name: str, path: Path, parameter: str = "") -> pd.Series:
    """Headers match whatever their case and spacing. `parameter` can name another."""
    found = table.loc[:, [_plain(header) == _plain(name) for header in table.columns]]
    if found.shape[1] > 1:
        raise InputError(f"{path.name} has {found.shape[1]} columns named {name!r}. Keep one.")
    if found.shape[1] == 0:
        raise InputError(
            f"{path.name} has no column {name!r}. Its columns are {listing(list(table), 30)}."
            + (f" Name the right one with {parameter}." if parameter else "")
        )
    return found.iloc[:, 0].str.normalize("NFC") if parameter else found.iloc[:, 0]


def _labels(
    table: pd.DataFrame, header: str | tuple[str, ...], single: bool, path: Path
) -> tuple[pd.Series, bool]:
    """Each row's label, and whether labels join several classes."""
    if isinstance(header, tuple) and len(header) > 1:
        flags = pd.DataFrame({name: _flags(column(table, name, path), path) for name in header})
        return flags.apply(lambda row: LABEL_SEPARATOR.join(sorted(row.index[row])), axis=1), True
    values = column(table, header if isinstance(header, str) else header[0], path, "label_column")
    values = _filled(values, "label", path).rename("label")
    if single or not values.str.contains(LABEL_SEPARATOR, regex=False).any():
        _refuse_two_spellings(values, path)
        return values, False
    parts = values.str.split(LABEL_SEPARATOR).explode().str.strip()
    _refuse_two_spellings(parts, path)
    return parts.groupby(level=0).agg(lambda p: LABEL_SEPARATOR.join(sorted(set(p) - {""}))), True


def _flags(values: pd.Series, path: Path) -> pd.Series:
    text = values.str.casefold().replace(FLAG_WORDS).str.replace(",", ".")
    flags = pd.to_numeric(text, errors="coerce").map({0: False, 1: True})
    if flags.isna().any():
        row = flags.index[flags.isna()][0]
        raise InputError(f"{path.name}, row {row}: {values.name} is {values[row]!r}, not 0 or 1.")
    return flags.astype(bool)


def _filled(values: pd.Series, name: str, path: Path) -> pd.Series:
    if blank := values.index[values == ""].astype(str).tolist():
        raise InputError(f"{path.name}: the {name} is blank in row {listing(blank)}.")
    return values


def _splits(values: pd.Series, path: Path) -> pd.Series:
    if (values == "").all():
        return values
    splits = values.str.casefold().map(SPLIT_NAMES)
    if splits.isna().any():
        row = splits.index[splits.isna()][0]
        raise InputError(
            f"{path.name}, row {row}: {values[row]!r} is not a split. "
            + suggest(values[row], ["train", "val", "test"])
        )
    return splits


def _refuse_two_spellings(values: pd.Series, path: Path) -> None:
    """'Glioma' beside 'glioma' would train as two classes."""
    first = values.drop_duplicates()
    for _, same in first.groupby(first.str.casefold().str.split().str.join(" ")):
        if len(same) > 1:
            spellings = " and ".join(f"{value!r} (row {row})" for row, value in same.items())
            raise InputError(f"{path.name} has the {values.name}s {spellings}. Spell them alike.")
