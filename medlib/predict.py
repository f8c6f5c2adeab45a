"""Classify images with a saved model, preprocessed as its training images were."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.data.pixels import refuse
from medlib.data.readers.decode import files_under
from medlib.data.readers.folders import NOT_AN_IMAGE
from medlib.data.readers.kinds import TABLE_SUFFIXES, is_dicom, is_image
from medlib.data.readers.parallel import Decoded, decode_files
from medlib.data.readers.table import listed_images
from medlib.errors import InputError, notify
from medlib.examples import first_slices
from medlib.imports import uncollected
from medlib.models.model_folder import domain_header_of, opening, preprocessing_of
from medlib.recipe import Preprocessing
from medlib.report.tables import prediction_table

if TYPE_CHECKING:
    from medlib.models.saved import SavedModel

type Inputs = str | Path | Iterable[str | Path] | pd.DataFrame


def predict(
    model: str | Path,
    images: Inputs,
    details: bool = False,
    heat_maps: str | Path | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """A row for each image or volume: `path`, `label`, and each class's probability.

    A folder stands for every image under it, and a table for those that it lists. Where an image
    may have several labels, `label` joins those whose probability is over one half. Each file that
    is passed over is named with the reason. If any cannot be read, `UnreadInputs` has the others'
    rows.

    `details` adds the column `unfamiliar`, and `domain` for a model that answers by domain.
    `heat_maps` is a folder to draw those in.
    """
    with opening(folder := Path(model).expanduser()):
        preprocessing, header = preprocessing_of(folder), domain_header_of(folder)
    reading = _Reading.of(images, preprocessing, header)
    # The files are decoded meanwhile.
    with uncollected():
        from medlib.answers import best_device
        from medlib.models.saved import load_model

    return _table(load_model(folder, best_device(device)), reading, details, heat_maps)


def predict_with(
    saved: SavedModel, images: Inputs, details: bool = False, heat_maps: str | Path | None = None
) -> pd.DataFrame:
    reading = _Reading.of(images, saved.preprocessing, saved.handover.domain_header)
    return _table(saved, reading, details, heat_maps)


class _Reading(NamedTuple):
    """`skipped` are the files that are passed over, and `problems` what cannot be read."""

    paths: list[str]
    skipped: dict[str, str]
    problems: dict[str, str]
    decoded: Iterator[Decoded]
    # Of each path, as a table gave it, or blank.
    domains: list[str]

    @classmethod
    def of(cls, images: Inputs, preprocessing: Preprocessing, domain_header: str) -> _Reading:
        paths: list[str] = []
        skipped: dict[str, str] = {}
        domains, problems = [], {}
        for item, domain in _listed(images, domain_header):
            found, passed_over = _sources(item)
            paths += found
            domains += [domain] * len(found)
            skipped |= passed_over
            if not found:
                problems[str(item)] = "it holds no image"
        if not paths:
            refuse(problems)
            raise InputError("There is no image to classify.")
        return cls(paths, skipped, problems, decode_files(paths, preprocessing), domains)


def _listed(images: Inputs, domain_header: str) -> Iterator[tuple[Path, str]]:
    """Each file or folder, with the domain that a table gives it."""
    given = [images] if isinstance(images, str | Path | pd.DataFrame) else list(images)
    for at, one in enumerate(given, 1):
        if not isinstance(one, pd.DataFrame):
            # A blank would stand for the whole working folder.
            if pd.isna(one) or not str(one).strip():
                raise InputError(f"Path {at} of {len(given)} is blank.")
            one = Path(one).expanduser()
            if not (one.suffix.lower() in TABLE_SUFFIXES and one.is_file()):
                yield one, ""
                continue
        paths, domains = listed_images(one, domain_header)
        yield from zip(map(Path, paths), domains, strict=True)


def _table(
    saved: SavedModel, reading: _Reading, details: bool, heat_maps: str | Path | None
) -> pd.DataFrame:
    from medlib import answers

    paths, skipped, problems, _, _ = reading
    named: list[str] = []
    given: list[str] = []
    volumes, domains = [], []
    drawings = answers.HeatMaps(saved, Path(heat_maps).expanduser(), paths) if heat_maps else None
    places = zip(reading.domains, answers.domain_numbers(saved, reading.domains), strict=True)

    def squares() -> Iterator[np.ndarray]:
        for path, (domain, number), decoded in zip(paths, places, reading.decoded, strict=True):
            if isinstance(decoded, Exception):
                problems[path] = str(decoded)
                continue
            skipped.update(decoded.skipped)
            for name, slices in decoded.scans.items():
                named.append(name)
                given.append(domain)
                if drawings:
                    drawings.draw(name, [image.image for image in slices], number)
                for image in slices:
                    volumes.append(len(named))
                    domains.append(number)
                    yield image.image

    # `domains` grows as it is read, one step ahead.
    found = answers.answers_of(saved, squares(), bool(drawings), domains)
    for path in sorted(skipped.keys() - set(paths)):
        notify(f"Passed over {path}: {skipped[path]}.")

    firsts = first_slices(np.array(volumes))
    logits, far = (metrics.by_volume(part, np.array(volumes))[firsts] for part in found[:2])
    rows, calls = (
        pd.DataFrame({"path": named}),
        metrics.calls_of(answers.decided(saved, logits), saved.multi_label),
    )
    table = prediction_table(rows, saved.classes, logits, calls, saved.multi_label)
    is_unfamiliar = far[:, 0] > 0.5
    notices = answers.inferred_notice(saved, given, used := found.domains[firsts])
    for notice in notices + answers.unfamiliar_notice(rows.path[is_unfamiliar].tolist(), len(rows)):
        notify(notice)
    if details:
        table = table.rename(columns={"unfamiliar": "unfamiliar (class)"})
        table["unfamiliar"] = is_unfamiliar if saved.handover.familiar else None
        if known := saved.handover.domains:
            table = table.rename(columns={"domain": "domain (class)"})
            table["domain"] = np.array(known)[used]
    try:
        refuse(problems)
    except InputError as error:
        raise UnreadInputs(str(error), table) from None
    return table


class UnreadInputs(InputError):
    """`table` has the predictions for the inputs that could be read."""

    def __init__(self, message: str, table: pd.DataFrame) -> None:
        super().__init__(message)
        self.table = table


def _sources(item: Path) -> tuple[list[str], dict[str, str]]:
    """The files and DICOM folders to decode, and the files that are passed over."""
    if not item.is_dir():
        return [str(item)], {}
    files = files_under(item)
    pictures = [path for path in files if is_image(path) and not is_dicom(path)]
    # DICOM files are read a folder at a time, which makes volumes of their series.
    folders = {str(Path(path).parent) for path in filter(is_dicom, filter(is_image, files))}
    series = [f for f in folders if folders.isdisjoint(map(str, Path(f).parents))]
    skipped = dict.fromkeys((path for path in files if not is_image(path)), NOT_AN_IMAGE)
    return sorted(pictures + series, key=lambda path: Path(path).parts), skipped
