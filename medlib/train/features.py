"""A frozen prefix's outputs, computed once for every seed, rate and method that shares them."""

import contextlib
import math
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from filelock import Timeout
from numpy.lib.format import open_memmap
from torch import Tensor

from medlib.files import is_sound, keep_if_sound, sealing
from medlib.models.inputs import prediction_batch
from medlib.spec import Examples, Job, digest_of, settings, versions
from medlib.store import Store
from medlib.train.batches import COPY, WARP, Images, augment, draw
from medlib.train.processor import has_room

# A copy is cut into parts so that several workers can fill it together.
PARTS, SMALLEST_PART = 8, 64


class Features(Images):
    """Each image has `copies` fixed copies: itself, then augmented ones.

    With too little room on disk, or no store, the same copies are computed as needed.
    `prefix_name` stands for all that decides `prefix`'s output, beside the job's first backbone.
    """

    def __init__(
        self,
        examples: Examples,
        job: Job,
        prefix: Callable[[Tensor], Tensor],
        prefix_name: str,
        copies: int,
        device: torch.device,
    ) -> None:
        whole = examples.whole or examples
        self.source = Images(whole, job.recipe, device)
        self.examples, self.recipe, self.device = examples, job.recipe, device
        self.prefix, self.copies = prefix, copies
        order = whole.positions.argsort()
        places = order[whole.positions.searchsorted(examples.positions, sorter=order)]
        self.places = torch.tensor(places, device=device)
        self.part_size = max(SMALLEST_PART, math.ceil(len(whole) / PARTS))
        self.parts: dict[tuple[int, int], np.ndarray] = {}
        self.held: Tensor | None = None
        if job.store and len(self):
            made_by = job.model.backbones[0].digest, prefix_name, job.model.version
            recipe = settings((job.recipe.preprocessing, job.recipe.augmentation))
            self._fill(Store(job.store), digest_of(versions(), made_by, recipe, whole.digest))
        if self.parts and has_room(device, sum(part.nbytes for part in self.parts.values())):
            self.hold()

    @property
    def resident(self) -> bool:
        return self.held is not None

    def hold(self) -> None:
        """Keep every copy of every image on the device."""
        rows = torch.arange(len(self), device=self.device)
        copies = (torch.full_like(rows, copy) for copy in range(self.copies))
        self.held = torch.stack([self._fetch(rows, copy) for copy in copies])

    def batch(self, rows: Tensor, draws: Tensor | None = None) -> Tensor:
        copies = torch.zeros_like(rows) if draws is None else (draws[:, COPY] * self.copies).long()
        return self._fetch(rows, copies) if self.held is None else self.held[copies, rows]

    def _fetch(self, rows: Tensor, copies: Tensor) -> Tensor:
        if not self.parts:
            return self._compute(self.places[rows], copies)
        size, pairs = self.part_size, zip(copies.tolist(), self.places[rows].tolist(), strict=True)
        features = np.stack(
            [self.parts[copy, place // size][place % size] for copy, place in pairs]
        )
        return torch.from_numpy(features).to(self.device)

    @torch.no_grad()
    def _compute(self, places: Tensor, copies: Tensor) -> Tensor:
        images = self.source.batch(places)
        if self.recipe.augmentation and (varied := copies > 0).any():
            draws = self._draws(places[varied].tolist(), copies[varied].tolist())
            images[varied] = augment(images[varied], self.recipe.augmentation, draws)
        return self.prefix(images)

    def _draws(self, places: list[int], copies: list[int]) -> Tensor:
        """From each image's own pixels, so that its copies are the same in every cache."""
        whole = self.source.examples
        pixels = np.load(whole.pixels, mmap_mode="r")[whole.positions[places]]
        seeds = (zlib.crc32(image, copy) for image, copy in zip(pixels, copies, strict=True))
        return torch.cat([draw(1, torch.Generator().manual_seed(s))[:, WARP] for s in seeds])

    def _fill(self, store: Store, key: str) -> None:
        folder = store.folder("features")
        paths = {
            (copy, part): folder / f"{key}-{copy}-{part}.npy"
            for copy in range(self.copies)
            for part in range(math.ceil(len(self.source) / self.part_size))
        }
        if missing := [place for place, path in paths.items() if not is_sound(path)]:
            first = torch.zeros(1, dtype=torch.long, device=self.device)
            example = self._compute(first, first)[0]
            if example.nbytes * self.part_size * len(missing) > shutil.disk_usage(folder).free / 2:
                return
            # First the parts that no other worker is making, then wait for the rest.
            for timeout in 0, -1:
                for place in missing:
                    lock = store.lock(paths[place].name)
                    with contextlib.suppress(Timeout), lock.acquire(timeout=timeout):
                        if not keep_if_sound(paths[place]):
                            self._write(paths[place], *place, tuple(example.shape))
        self.parts = {place: np.asarray(np.load(path, "r")) for place, path in paths.items()}

    def _write(self, path: Path, copy: int, part: int, shape: tuple[int, ...]) -> None:
        places = torch.arange(len(self.source), device=self.device).split(self.part_size)[part]
        size = prediction_batch(self.recipe.preprocessing, self.device)
        with sealing(path) as partial:
            array = open_memmap(partial, "w+", np.float32, (len(places), *shape))
            for at, batch in zip(range(0, len(places), size), places.split(size), strict=True):
                array[at : at + size] = self._compute(batch, torch.full_like(batch, copy)).cpu()
            del array
