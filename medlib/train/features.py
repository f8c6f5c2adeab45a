"""A frozen prefix's outputs, computed once for every table, seed and method that shares them."""

import shutil
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from medlib.digests import digest_of, settings
from medlib.examples import Examples
from medlib.models.inputs import prediction_batch
from medlib.spec import Job, versions
from medlib.store import Store
from medlib.train.batches import COPY, WARP, Images, augment, draw
from medlib.train.feature_cache import FeatureCache
from medlib.train.processor import has_room

# A short batch is padded to this on a CPU, so that features round alike in any company.
LARGEST_CPU_BATCH = 20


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
        self.source = Images(examples, job.recipe, device)
        self.examples, self.recipe, self.device = examples, job.recipe, device
        self.prefix, self.copies = prefix, copies
        self.cache: FeatureCache | None = None
        self.held: Tensor | None = None
        # What to subtract from the features of each domain.
        self.centres: Tensor | None = None
        if job.store and len(self):
            made_by = job.model.backbones[0].digest, prefix_name, job.model.version
            recipe = settings((job.recipe.preprocessing, job.recipe.augmentation))
            key = digest_of(versions(), made_by, recipe, self.source.squares.shape[3])
            self._fill(FeatureCache(Store(job.store), key))
        if self.cache:
            each = self.cache.read(self.places[0, :1]).nbytes
            if has_room(device, each * copies * len(self)):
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
        features = self._fetch(rows, copies) if self.held is None else self.held[copies, rows]
        return features if self.centres is None else features - self.centres[self.domains[rows]]

    def whole(self) -> Tensor:
        if self.held is None:
            return super().whole()
        return self.batch(torch.arange(len(self), device=self.device))

    def _fetch(self, rows: Tensor, copies: Tensor) -> Tensor:
        if not self.cache:
            return self._compute(rows, copies)
        places = self.places[copies.tolist(), rows.tolist()]
        return torch.from_numpy(self.cache.read(places)).to(self.device)

    @torch.no_grad()
    def _compute(self, rows: Tensor, copies: Tensor) -> Tensor:
        images = self.source.batch(rows)
        if self.recipe.augmentation and (varied := copies > 0).any():
            draws = self._draws(rows[varied].tolist(), copies[varied].tolist())
            images[varied] = augment(images[varied], self.recipe.augmentation, draws)
        return self.prefix(images)

    def _draws(self, rows: list[int], copies: list[int]) -> Tensor:
        """From each image's own pixels, so that its copies are the same in every table."""
        pixels = self.source.squares[self.examples.positions[rows]]
        seeds = (zlib.crc32(image, copy) for image, copy in zip(pixels, copies, strict=True))
        return torch.cat([draw(1, torch.Generator().manual_seed(s))[:, WARP] for s in seeds])

    def _fill(self, cache: FeatureCache) -> None:
        numbers = self.examples.copy_numbers(self.copies)
        distinct, firsts = np.unique(numbers, return_index=True)
        size = prediction_batch(self.recipe.preprocessing, self.device)
        size = min(size, LARGEST_CPU_BATCH) if self.device.type == "cpu" else size

        def compute(wanted: np.ndarray) -> Iterator[np.ndarray]:
            for at in range(0, len(wanted), size):
                batch = firsts[distinct.searchsorted(wanted[at : at + size])]
                pairs = np.divmod(np.resize(batch, size), len(self))
                copies, rows = torch.tensor(np.array(pairs), device=self.device)
                yield self._compute(rows, copies)[: len(batch)].cpu().numpy()

        self.places = cache.find(numbers)
        if len(missing := numbers[self.places[..., 0] < 0]):
            first = torch.zeros(1, dtype=torch.long, device=self.device)
            example = self._compute(first, first)[0]
            if example.nbytes * len(missing) > shutil.disk_usage(cache.folder).free / 2:
                return
            cache.fill(missing, compute, tuple(example.shape))
            self.places = cache.find(numbers)
        self.cache = cache if self.places.min() >= 0 else None
