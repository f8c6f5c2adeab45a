"""Which column of a table names its images, and which file each of its cells means."""

import os
import re
from collections import defaultdict
from pathlib import Path

import pandas as pd

from medlib.data.readers.decode import is_shown
from medlib.data.readers.kinds import has_image_suffix, is_image
from medlib.data.readers.spreadsheet import column, first_header
from medlib.errors import InputError, listing

# The surer first. Two of one rank are ambiguous.
RANKED_HEADERS = (
    ("path",),
    ("file_path", "image_path", "img_path", "dicom_path", "full_path", "relative_path"),
    ("file_name", "file", "image_file", "image_filename", "fname"),
    ("image", "img", "image_name", "image_index", "scan"),
    ("image_id", "img_id", "id_code", "isic_id"),
    ("id",),
)
USUAL_HEADERS = tuple(header for rank in RANKED_HEADERS for header in rank)
# How far below a table the folder of its images may lie.
DEEPEST = 2
SUFFIX = re.compile(r"\.[a-z]\w*(\.gz)?$", re.IGNORECASE)
MASKS = re.compile(r"(mask|label(s|map)|seg|annot|truth|\bgt\b)[^/]*/", re.IGNORECASE)


def image_header(table: pd.DataFrame, path: Path) -> str:
    for rank in RANKED_HEADERS:
        found = [name for name in rank if first_header(table, name)]
        if found and not _names_files(column(table, found[0], path)) and rank in RANKED_HEADERS[3:]:
            # An ID may only count the rows.
            found += [str(name) for name, cells in table.items() if _names_files(cells)]
        if len(found) > 1:
            raise InputError(
                f"{path.name} has the columns {listing(found)}, and either could name its images. "
                "Say which with path_column."
            )
        if found:
            return found[0]
    return USUAL_HEADERS[0]


def located(names: pd.Series, table: Path) -> pd.Series:
    """A name that is no file may lack its suffix or, if all the names do, its folder.

    What is still not found stays as it is, for the decoder to name.
    """
    root = table.parent

    def exists(name: str) -> bool:
        return os.path.lexists(os.path.join(root, name))  # noqa: PTH118

    # Once one whole name is found, the others are not looked for one by one.
    is_rooted = exists(names.iloc[0])
    is_missing = [not ((is_rooted and has_image_suffix(n)) or exists(n)) for n in names.tolist()]
    missing = names[is_missing]
    if missing.empty:
        return names
    parts = missing.str.rpartition("/")
    # A column of numbers with a gap is saved as 7.0.
    folders, wanted = parts[0] + parts[1], parts[2].str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    places = {folder: _by_name(root, [folder]) for folder in set(folders)}
    found = [places[folder].get(name, []) for folder, name in zip(folders, wanted, strict=True)]
    is_guessed = all(is_missing) and set(folders) == {""} and not any(found)
    if is_guessed:
        anywhere = _by_name(root, _folders_under(root))
        found = [sorted(anywhere.get(name, [])) for name in wanted]
    names = names.copy()
    for (row, name), files in zip(missing.items(), found, strict=True):
        if len(files) > 1 or (is_guessed and files and MASKS.search(files[0])):
            others = files + ["an image elsewhere"] * (len(files) == 1)
            raise InputError(
                f"{table.name}, row {row}: {name} could be {listing(others, 3, ' or ')}. "
                "Write the whole path."
            )
        names[row] = files[0] if files else name
    return names


def _names_files(cells: pd.Series) -> bool:
    return cells.head(20).map(has_image_suffix).all()


def _by_name(root: Path, folders: list[str]) -> dict[str, list[str]]:
    """The images and series in these folders, by their names with and without a suffix."""
    found = defaultdict(list)
    for folder in folders:
        _, series, files = next(os.walk(root / folder), ("", [], []))
        images = [name for name in sorted(files) if is_image(f"{root}/{folder}{name}")]
        for name in filter(is_shown, series):
            found[name].append(folder + name)
        for name in filter(is_shown, images):
            for form in {name, SUFFIX.sub("", name)}:
                found[form].append(folder + name)
    return found


def _folders_under(root: Path) -> list[str]:
    patterns = ("*/" * depth for depth in range(1, DEEPEST + 1))
    folders = (path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    return [f"{path.as_posix()}/" for path in folders if all(map(is_shown, path.parts))]
