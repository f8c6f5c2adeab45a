"""A user's own table of images, as people save and type it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from medlib.data.assembly import has_dicom_groups, manifest_of_files
from medlib.data.manifest import BLANK_DOMAIN, LABEL_SEPARATOR, SPLITS, UNCERTAIN, Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers.group_columns import NO_COLUMN, doubt, id_columns, read_groups, suspects
from medlib.data.readers.image_column import USUAL_HEADERS, image_header, located
from medlib.data.readers.spreadsheet import cells_of, column, first_header, read_cells
from medlib.errors import InputError, listing, plural, suggest

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
FLAG_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}


@dataclass(frozen=True)
class Columns:
    """Headers that differ from `label`, `domain` and `patient`, or from the study's `usual` two.

    A grid needs a domain for each image. A task does not, and its images may have several labels:
    joined by `|` in one column, or as several columns of 0 and 1.
    """

    label: str | tuple[str, ...] | None = None
    domain: str | None = None
    patient: str | None = None
    path: str | None = None
    usual: tuple[str, str] = field(default=("label", "domain"), compare=False)
    for_grid: bool = field(default=True, compare=False)
    with_splits: bool = field(default=True, compare=False)
    with_labels: bool = field(default=True, compare=False)
    # The header that a saved model was trained with.
    known_domain: str = field(default="", compare=False)

    @property
    def domain_headers(self) -> list[str]:
        return [self.known_domain or "domain", "domain", self.usual[1]]


def read_table(given: Path | pd.DataFrame, columns: Columns, cache: PixelCache) -> Manifest:
    """Image paths are relative to the table, or for a DataFrame to the working folder.

    Rows are numbered as in a spreadsheet, or in a DataFrame from 0.
    """
    table, path = _opened(given, columns.path)
    images = columns.path or image_header(table, path)
    written, paths = _paths(table, images, path)
    rows = pd.DataFrame(
        {"path": paths, "written": written.mask(written == paths, ""), "line": table.index}
    )
    label = columns.label or first_header(table, "label", *columns.usual[:1]) or "label"
    rows["label"], multi_label = "", False
    if columns.with_labels:
        rows["label"], multi_label = _labels(table, label, columns.for_grid, path)
    distinct = rows.drop_duplicates(["path", "label"])
    if len(clash := distinct[distinct.duplicated("path")]) and not cache.tolerant:
        raise InputError(
            f"{path.name}, row {clash.index[0]}: {clash.path.iloc[0]} is listed again under "
            f"another label. Write several labels in one row, as a{LABEL_SEPARATOR}b."
        )
    notes = ["An image may have several labels."] if multi_label else []

    domain = columns.domain or first_header(table, *columns.domain_headers)
    views_will_do = len(cache.preprocessing.views or ()) > 1
    if domain or (columns.for_grid and not views_will_do):
        rows["domain"] = column(table, domain or "domain", path, "domain_column")
        _refuse_two_spellings(rows.domain, path)
        if not columns.for_grid:
            rows["domain"] = rows.domain.replace("", BLANK_DOMAIN)
    blank = rows.get("domain", pd.Series("-", rows.index)) == ""
    if blank.all():
        raise InputError(f"{path.name} lists no image with a domain.")
    if blank.any():
        notes.append(f"Left out: {plural(blank.sum(), 'image')} whose domain is blank.")

    names = [images, *(label if isinstance(label, tuple) else [label]), domain]
    used = [str(column(table, n, path).name) for n in names if n and first_header(table, n)]
    if split := first_header(table, "split") or _header_of_splits(table, used):
        values = column(table, split, path)
        rows["split"] = _splits(values, path) if columns.with_splits else ""
        used.append(str(values.name))
    is_settled = (columns.patient or "").casefold() == NO_COLUMN
    if has_groups := not is_settled:
        named = columns.patient
        named = named if columns.with_labels or first_header(table, named or "") else None
        groups = read_groups(table, named, used, path)
        rows, used, is_settled = rows.join(groups.rows), used + groups.headers, groups.of_people
        if groups.headers:
            notes.append(f"Images that share a {' or a '.join(groups.headers)} are split as one.")
    rows["origin"] = f"{path.name}, row " + rows.index.astype(str) + ": " + rows.path
    name = f"{path.absolute().parent.name}/{path.name}"
    manifest = manifest_of_files(name, path.parent, rows[~blank], cache, notes)
    manifest = manifest.accounting_for(rows[blank], "its domain is blank")
    if not (is_settled or has_dicom_groups(manifest)) and (found := suspects(table, rows, used)):
        if not cache.tolerant:
            raise doubt(found, path)
        manifest = manifest.with_rows(manifest.rows, str(doubt(found, path)))
    ids = id_columns(table, columns.patient) if has_groups else pd.DataFrame()
    return replace(manifest, multi_label=multi_label, ids=ids)


def listed_images(given: Path | pd.DataFrame, domain_header: str) -> tuple[list[str], list[str]]:
    """A table's images, and their domains, which may be blank."""
    table, path = _opened(given, None)
    _, paths = _paths(table, image_header(table, path), path)
    header = first_header(table, *Columns(known_domain=domain_header).domain_headers)
    domains = column(table, header, path, "domain_column").tolist() if header else [""] * len(table)
    root = path.parent if isinstance(given, Path) else Path()
    return [str(root / one) for one in paths], domains


def joined_flags(table: pd.DataFrame, headers: Sequence[str], path: Path) -> pd.Series:
    """Columns of 1, 0 or blank, and -1 (uncertain) as one label for each row."""
    labels = pd.Series("", table.index, str)
    for name in sorted(headers):
        values = column(table, name, path)
        text = values.str.casefold().replace(FLAG_WORDS).str.replace(",", ".")
        words = {0: "", 1: name + LABEL_SEPARATOR, -1: UNCERTAIN + name + LABEL_SEPARATOR}
        if (parts := pd.to_numeric(text, errors="coerce").map(words)).isna().any():
            row = parts.index[parts.isna()][0]
            raise InputError(f"{path.name}, row {row}: {name} is {values[row]!r}, not 1, 0 or -1.")
        labels += parts.astype(str)
    return labels.str.removesuffix(LABEL_SEPARATOR)


def _opened(given: Path | pd.DataFrame, image_header: str | None) -> tuple[pd.DataFrame, Path]:
    path = given if isinstance(given, Path) else Path.cwd() / "DataFrame"
    headers = [image_header] if image_header else USUAL_HEADERS
    table = read_cells(path, *headers) if isinstance(given, Path) else cells_of(given)
    if table.empty:
        raise InputError(f"{path.name} has no rows below its header.")
    return table, path


def _paths(table: pd.DataFrame, header: str, path: Path) -> tuple[pd.Series, pd.Series]:
    """As written, and as files."""
    written = _filled(column(table, header, path), "path", path)
    paths = written.str.replace("\\", "/").str.replace(r"^~/", f"{Path.home()}/", regex=True)
    return written, located(paths, path)


def _labels(
    table: pd.DataFrame, header: str | tuple[str, ...], single: bool, path: Path
) -> tuple[pd.Series, bool]:
    """Each row's label, and whether labels join several classes."""
    if isinstance(header, tuple) and len(header) > 1:
        return joined_flags(table, header, path), True
    values = column(table, header if isinstance(header, str) else header[0], path, "label_column")
    values = _filled(values, "label", path).rename("label")
    if single or not values.str.contains(LABEL_SEPARATOR, regex=False).any():
        _refuse_two_spellings(values, path)
        return values, False
    parts = values.str.split(LABEL_SEPARATOR).explode().str.strip()
    _refuse_two_spellings(parts, path)
    return parts.groupby(level=0).agg(lambda p: LABEL_SEPARATOR.join(sorted(set(p) - {""}))), True


def _filled(values: pd.Series, name: str, path: Path) -> pd.Series:
    if blank := values.index[values == ""].astype(str).tolist():
        raise InputError(f"{path.name}: the {name} is blank in row {listing(blank)}.")
    return values


def _header_of_splits(table: pd.DataFrame, used: Sequence[str]) -> str | None:
    """A column that holds only the names of splits is the split, whatever it is called."""
    for header, values in table.items():
        found = {SPLIT_NAMES.get(text, text) for text in map(str.casefold, values.unique())}
        is_whole = "train" in found and found <= set(SPLITS)
        is_partial = {"", "test"} <= found <= {"", "validation", "test"}
        if header not in used and (is_whole or is_partial):
            return header
    return None


def _splits(values: pd.Series, path: Path) -> pd.Series:
    """Where no row is marked for training, the blank ones are."""
    if (values == "").all():
        return values
    splits = values.str.casefold().map(SPLIT_NAMES)
    if not (splits == "train").any():
        splits = splits.mask(values == "", "train")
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
    plain = first.str.normalize("NFKC").str.casefold().str.split().str.join(" ")
    for _, same in first.groupby(plain.str.replace(r"(?<=\d)\.0+$|\.$", "", regex=True)):
        if len(same) > 1:
            spellings = " and ".join(f"{value!r} (row {row})" for row, value in same.items())
            raise InputError(f"{path.name} has the {values.name}s {spellings}. Spell them alike.")
