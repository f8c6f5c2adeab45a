"""A frozen prefix's outputs, computed once for every seed, rate and method that shares them."""

import contextlib
import math
import shutil
from pathlib import Path

import numpy as np
import torch
from filelock import Timeout
from numpy.lib.format import open_memmap
from torch import Tensor

from medlib.models.classifier import Classifier
from medlib.spec import NUMERICS_VERSION, Examples, Job, digest_of, settings
from medlib.store import Store, publishing
from medlib.train.batches import DRAWS_PER_IMAGE, Images, augment, prediction_batch

# A view is cut into parts so that several workers can fill it together.
PARTS, SMALLEST_PART = 8, 64


class Features(Images):
    """Each image has `views` fixed views: itself, then augmented ones.

    Where the disk has too little room, or there is no store, the same views are computed as needed.
    """

    def __init__(
        self, examples: Examples, job: Job, model: Classifier, views: int, device: torch.device
    ) -> None:
        super().__init__(examples, job.recipe, device)
        self.model, self.views = model, views
        generator = torch.Generator().manual_seed(0)
        self.draws = torch.rand(views, len(self), DRAWS_PER_IMAGE, generator=generator)
        self.part_size = max(SMALLEST_PART, math.ceil(len(self) / PARTS))
        self.parts: dict[tuple[int, int], np.ndarray] = {}
        if job.store and len(self):
            self._fill(Store(job.store), job)

    def batch(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        views = torch.randint(
            self.views if generator else 1, rows.shape, generator=generator or torch.Generator()
        )
        if not self.parts:
            return self._compute(rows, views)
        size = self.part_size
        pairs = zip(views.tolist(), rows.tolist(), strict=True)
        features = np.stack([self.parts[view, row // size][row % size] for view, row in pairs])
        return torch.from_numpy(features).to(self.targets.device)

    @torch.no_grad()
    def _compute(self, rows: Tensor, views: Tensor) -> Tensor:
        images = super().batch(rows)
        if self.recipe.augmentation and (varied := views > 0).any():
            draws = self.draws[views[varied], rows[varied]]
            images[varied] = augment(images[varied], self.recipe.augmentation, draws)
        return self.model.prefix(images)

    def _fill(self, store: Store, job: Job) -> None:
        made_by = job.model.backbones[0].digest, self.model.prefix_name
        recipe = settings((self.recipe.preprocessing, self.recipe.augmentation))
        key = digest_of(NUMERICS_VERSION, made_by, recipe, self.examples.digest)
        folder = store.folder("features")
        paths = {
            (view, part): folder / f"{key}-{view}-{part}.npy"
            for view in range(self.views)
            for part in range(math.ceil(len(self) / self.part_size))
        }
        if missing := [place for place, path in paths.items() if not path.exists()]:
            first = torch.zeros(1, dtype=torch.long)
            example = self._compute(first, first)[0]
            if example.nbytes * self.part_size * len(missing) > shutil.disk_usage(folder).free / 2:
                return
            # First the parts that no other worker is making, then wait for the rest.
            for timeout in 0, -1:
                for place in missing:
                    lock = store.lock(paths[place].name)
                    with contextlib.suppress(Timeout), lock.acquire(timeout=timeout):
                        if not paths[place].exists():
                            self._write(paths[place], *place, tuple(example.shape))
        self.parts = {place: np.asarray(np.load(path, "r")) for place, path in paths.items()}

    def _write(self, path: Path, view: int, part: int, shape: tuple[int, ...]) -> None:
        rows = torch.arange(len(self)).split(self.part_size)[part]
        size = prediction_batch(self.recipe.preprocessing)
        with publishing(path) as partial:
            array = open_memmap(partial, "w+", np.float32, (len(rows), *shape))
            for at, batch in zip(range(0, len(rows), size), rows.split(size), strict=True):
                array[at : at + size] = self._compute(batch, torch.full_like(batch, view)).cpu()
            del array
