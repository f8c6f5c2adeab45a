"""What a saved model makes of decoded images."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

from medlib import metrics
from medlib.data.manifest import BLANK_DOMAIN
from medlib.data.readers.decode import HEAT_MAP
from medlib.errors import InputError, listing, plural
from medlib.models.familiar import FLAGGED_SHARE, distances, with_features
from medlib.models.heat import under_heat
from medlib.models.inputs import prediction_batch, prepare
from medlib.models.methods import OWN
from medlib.models.methods.filled import INFERRED
from medlib.models.saved import SavedModel
from medlib.sweep.devices import usable_gpus
from medlib.train import cards
from medlib.train.processor import fast_products


def best_device(asked: str = "auto") -> torch.device:
    return torch.device(next(usable_gpus(asked, cards.faults(asked)), "cpu"))


class Answers(NamedTuple):
    """`logits` are (images, classes), and `is_far` (images, 1) is 1 for an unfamiliar image.

    `domains` number those that the images were answered in, by a model that has any.
    """

    logits: np.ndarray
    is_far: np.ndarray
    domains: np.ndarray


@fast_products()
def answers_of(
    saved: SavedModel,
    squares: Iterator[np.ndarray],
    in_turn: bool = False,
    domains: Iterable[int] | None = None,
) -> Answers:
    """`in_turn` leaves every core to whatever `squares` does between batches."""
    side, familiar = saved.preprocessing.image_size, saved.handover.familiar
    size, classifier = prediction_batch(saved.preprocessing, saved.device), saved.classifier.eval()
    judge = (saved.members or [saved])[familiar["member"][0] if familiar else 0]

    @torch.no_grad()
    def answer(batch: tuple[tuple[np.ndarray, int], ...]) -> tuple[np.ndarray, ...]:
        pixels = np.stack([np.broadcast_to(square, (side, side, 3)) for square, _ in batch])
        images = prepare(torch.from_numpy(pixels).to(saved.device), saved.preprocessing)
        places = torch.tensor([domain for _, domain in batch], device=saved.device)
        run = partial(classifier.placed, images, places)
        logits, features = with_features(judge.classifier, familiar.get("layers", ()), run)
        is_far = distances(familiar, features) > familiar["limit"] if familiar else False
        return logits.cpu().numpy(), np.broadcast_to(is_far, len(batch)), places.cpu().numpy()

    # A user's own network may keep state, and a card is one queue.
    in_turn = in_turn or saved.method == OWN or saved.device.type != "cpu"
    threads = 1 if in_turn else torch.get_num_threads()
    # With several at once, smaller batches keep their tensors in the cache.
    size = size if threads == 1 else max(size // 2, 8)
    placed = zip(squares, itertools.repeat(INFERRED) if domains is None else domains, strict=False)
    batches = itertools.batched(placed, size, strict=False)
    none = np.empty((0, len(saved.classes)), np.float32), np.empty(0), np.empty(0, int)
    parts = zip(none, *_side_by_side(answer, batches, threads), strict=True)
    logits, flags, places = map(np.concatenate, parts)
    return Answers(logits, flags[:, None], places)


def domain_numbers(saved: SavedModel, names: Iterable[str]) -> list[int]:
    """`INFERRED` for a name that is blank, or that the model does not know."""
    known = {name.casefold(): number for number, name in enumerate(saved.handover.domains)}
    known.pop(BLANK_DOMAIN, None)
    return [known.get(name.casefold(), INFERRED) for name in names]


def inferred_notice(saved: SavedModel, names: Sequence[str], used: np.ndarray) -> list[str]:
    """`names` are the domains that were given, and `used` those that were answered in."""
    known, is_inferred = saved.handover.domains, np.equal(domain_numbers(saved, names), INFERRED)
    if not (known and is_inferred.any()):
        return []
    counts = Counter(known[number] for number in used[is_inferred]).most_common()
    images = plural(sum(count for _, count in counts), "image")
    line = (
        f"This model answers by domain, and inferred that of {images}: "
        f"{listing([f'{name} {count:,}' for name, count in counts])}."
    )
    if unknown := sorted(set(np.array(names)[is_inferred].tolist()) - {"", BLANK_DOMAIN}):
        return [f"{line} It does not know the domain {listing(unknown)}."]
    return [f"{line} A table with a {saved.handover.domain_header or 'domain'} column is surer."]


def _side_by_side(answer: Callable, batches: Iterator[tuple], threads: int) -> list:
    """A batch to each core is faster than each batch over all, and decoding goes on meanwhile."""
    first = list(itertools.islice(batches, threads))
    if threads == 1 or len(first) < threads:
        return list(map(answer, itertools.chain(first, batches)))
    with threadpool_limits(1), ThreadPoolExecutor(threads, "", torch.set_num_threads, (1,)) as pool:
        try:
            answers = [pool.submit(answer, batch) for batch in first]
            for batch in batches:
                answers.append(pool.submit(answer, batch))
                answers[-threads - 1].result()  # or every decoded image would wait in memory
            return [future.result() for future in answers]
        finally:
            torch.set_num_threads(threads)


def unfamiliar_notice(paths: list[str], total: int) -> list[str]:
    if not paths:
        return []
    return [
        f"{len(paths):,} of {plural(total, 'image')} ({len(paths) / total:.0%}) are unfamiliar to "
        f"the model, where about {FLAGGED_SHARE:.0%} of its own kind would be. Do not trust its "
        f"answers for {listing(paths, 3)}."
    ]


class HeatMaps:
    """A folder with `NAME.heat.png` for each input, laid out as the inputs' own folders are."""

    def __init__(self, model: SavedModel, folder: Path, inputs: list[str]) -> None:
        self.model, self.folder = model, folder
        self.root = os.path.commonpath([os.path.dirname(os.path.abspath(p)) for p in inputs])  # noqa: PTH100, PTH120

    def draw(self, path: str, squares: list[np.ndarray], domain: int) -> None:
        """For the class that is called. Of a volume, on the slice that speaks most for it."""
        logits = answers_of(self.model, iter(squares), domains=itertools.repeat(domain)).logits
        k = decided(self.model, logits.mean(axis=0, keepdims=True)).argmax()
        square = squares[metrics.log_odds(logits, self.model.multi_label)[:, k].argmax()]
        drawn = self.folder / (os.path.relpath(path, self.root) + HEAT_MAP)
        try:
            drawn.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(under_heat(self.model, square, int(k))).save(drawn)
        except OSError as error:
            raise InputError(f"heat maps: cannot write {drawn} ({error.strerror}).") from None


def decided(saved: SavedModel, logits: np.ndarray) -> np.ndarray:
    threshold = saved.handover.threshold
    return threshold.applied(logits, saved.classes, saved.multi_label) if threshold else logits
