"""Which column of a table names its images, and which file each of its cells means."""

import os
from collections import defaultdict
from pathlib import Path

import pandas as pd

from medlib.data.readers.decode import is_shown
from medlib.data.readers.kinds import is_image
from medlib.data.readers.spreadsheet import first_header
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


def image_header(table: pd.DataFrame, path: Path) -> str:
    for rank in RANKED_HEADERS:
        found = [name for name in rank if first_header(table, name)]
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
    is_missing = [not os.path.lexists(os.path.join(root, name)) for name in names]  # noqa: PTH118
    missing = names[is_missing]
    if missing.empty:
        return names
    parts = missing.str.rpartition("/")
    folders, wanted = (parts[0] + parts[1]), parts[2]
    places = {folder: _by_name(root, [folder]) for folder in set(folders)}
    found = [places[folder].get(name, []) for folder, name in zip(folders, wanted, strict=True)]
    if all(is_missing) and set(folders) == {""} and not any(found):
        anywhere = _by_name(root, _folders_under(root))
        found = [anywhere.get(name, []) for name in wanted]
    names = names.copy()
    for (row, name), files in zip(missing.items(), found, strict=True):
        if len(files := sorted(file for file in files if is_image(str(root / file)))) > 1:
            raise InputError(
                f"{table.name}, row {row}: {name} could be {listing(files, 3, ' or ')}. "
                "Write the whole path."
            )
        names[row] = files[0] if files else name
    return names


def _by_name(root: Path, folders: list[str]) -> dict[str, list[str]]:
    """The files in these folders, by their names with and without a suffix."""
    found = defaultdict(list)
    for folder in folders:
        for name in filter(is_shown, next(os.walk(root / folder), ("", [], []))[2]):
            for form in {name, name.removesuffix(".gz").rpartition(".")[0]}:
                found[form].append(folder + name)
    return found


def _folders_under(root: Path) -> list[str]:
    patterns = ("*/" * depth for depth in range(1, DEEPEST + 1))
    folders = (path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    return [f"{path.as_posix()}/" for path in folders if all(map(is_shown, path.parts))]
