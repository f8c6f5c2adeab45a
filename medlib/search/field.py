"""Who enters a search, and how its budget is shared among them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from medlib.data.selection import Listed
from medlib.errors import listing
from medlib.examples import Selection
from medlib.experiment.study import Variant
from medlib.models.families import is_other_timm
from medlib.models.methods import BUILT, DEPTHS
from medlib.models.price import Price
from medlib.recipe import CACHED_COPIES
from medlib.search.heats import NO_ROWS, SHORTEST_HEAT_STEPS, Heat, as_heat, by_rate, lasting
from medlib.search.race import Candidate, Race
from medlib.spec import Run
from medlib.tasks.plan import Entry, Task, thinned

if TYPE_CHECKING:
    from medlib.search.study import SearchStudy


SEARCH_HEATS = Heat(1 / 8, 0.13, 240, 2), Heat(1 / 3, 0.17, 480, 1)
# No heat is held that would leave a finalist fewer steps.
SHORTEST_FINAL_STEPS = 300
# Tuning every weight starts slower than the other methods, and tends to end higher.
FAVOURITES_ALLOWANCE = 0.9
# The most of a budget that frozen features may take, and the fewest images worth a head.
FROZEN_SHARE, FEWEST_FROZEN_IMAGES = 0.25, 600
HEAD_STEPS, HEAD_BATCH, HEAD_QUARTERS = 500, 64, (4, 2, 1)
HEAD_RATE, WEIGHT_DECAY, CHECKPOINTS = 1.5e-3, 0.05, 8


@dataclass
class OpenField:
    """Three lanes share a budget: ways to tune a ViT, a CNN, and heads on frozen features."""

    study: SearchStudy
    task: Task
    budget: float

    def race(self) -> Race:
        favourites = [entries[0] for entries in self.lanes.values()]
        scoring = sum(self._price(entry).predicted for entry in favourites) * self.scored_images
        # However many images there are to score, training keeps a third of the budget.
        work = max(self.budget - self.frozen_work - scoring, self.budget / 3)
        lengths = [0.0] * len(SEARCH_HEATS)
        for stage in reversed(range(len(SEARCH_HEATS))):
            tried = [*lengths[:stage], self._heat_length(stage, work), *lengths[stage + 1 :]]
            left = work - self._heats_work(tried)
            if not tried[stage] or not self._suffices(left):
                break
            lengths = tried
        final_work = (work - self._heats_work(lengths)) / len(self.lanes)
        candidates = [
            self._candidate(lane, entry, lengths, final_work)
            for lane, entries in self.lanes.items()
            for entry in entries
            if entry is entries[0] or lengths[self._first_heat(entry)]
        ]
        heads = self._heads(is_raced=bool(lengths[-1]))
        entered = {candidate.name for candidate in candidates}
        absent = [e.method for lane in self.lanes.values() for e in lane if e.method not in entered]
        absent += [] if heads else ["heads on frozen features"]
        notes = [f"The budget is too small to try {listing(absent, 30, '; ')}."] if absent else []
        survivors = tuple(heat.survivors for heat in SEARCH_HEATS)
        pool, probe = len(self._rows.train), self._probe(heads)
        return Race(candidates + heads, survivors, self.study.store, pool, probe, notes)

    @cached_property
    def lanes(self) -> dict[str, list[Entry]]:
        """The tuned ones, each with its favourite first."""
        study = self.study
        if is_other_timm(study.backbone):
            return {
                "cnn": self._entries(replace(study.variant("full", [study.backbone]), method="cnn"))
            }
        lanes = {"vit": [], "cnn": self._entries(Variant("cnn", study.families.vits.side_spec()))}
        for method in study.methods:
            # Dropping paths only slows a training as short as these.
            options = {"drop_path": 0.0} if method == "full" else {}
            variant = study.variant(
                method, [study.backbone], options | study.method_options.get(method, {})
            )
            # As a ViT's finalist, a side network would leave the blend with the same CNN twice.
            lanes["cnn" if BUILT[method].second == "side" else "vit"] += self._entries(variant)
        return lanes

    @cached_property
    def scored_images(self) -> int:
        return len(self._rows.validation) + len(self._rows.test)

    @cached_property
    def frozen_images(self) -> int:
        """How many training images, copies included, the budget lets a frozen backbone read."""
        reached = FROZEN_SHARE * self.budget / self._frozen_price - self.scored_images
        pool = len(self._rows.train)
        copies = CACHED_COPIES if self._head_entries[0].first.recipe.augmentation else 1
        if reached < min(pool, FEWEST_FROZEN_IMAGES):
            return 0
        return int(reached) if reached < pool else pool * min(int(reached / pool), copies)

    @property
    def frozen_work(self) -> float:
        images = self.frozen_images and self.frozen_images + self.scored_images
        return images * self._frozen_price

    @cached_property
    def _selections(self) -> dict[int, Selection]:
        return self.study.selections(self.task)

    @property
    def _rows(self) -> Selection:
        return self._selections[self.study.seeds[0]]

    def _entries(self, variant: Variant) -> list[Entry]:
        """A favourite enters both upright and with quarter turns, which suit only some organs."""
        study, entries = self.study, []
        entry = study.entry(self.task, self._selections, replace(variant, own=study.own_code))
        balanced = self.task.manifest.multi_label or study.class_weights
        recipe: dict = {"evened": not balanced, "class_weights": balanced, "cached_copies": None}
        recipe |= {"head_rate": HEAD_RATE, "weight_decay": WEIGHT_DECAY}
        if variant.model.method == "cnn":  # its batch normalisation is noisy on few images
            recipe["batch_size"] = 2 * study.batch_size
        for one in by_rate(entry.with_recipe(**recipe)):
            entries.append(one)
            usual = one.first.recipe.augmentation
            if _is_favourite(one) and usual and usual.flip:
                turned = one.with_recipe(augmentation=replace(usual, quarter_turns=True))
                entries.append(turned.named(f"{one.method}, turned"))
        return entries

    def _price(self, entry: Entry) -> Price:
        return Price.of(entry.first.model, self.study.image_size)

    def _first_heat(self, entry: Entry) -> int:
        return len(SEARCH_HEATS) - 1 if _is_favourite(entry) else 0

    def _entrants(self, stage: int) -> list[Price]:
        """Those who come from an earlier heat are not known yet, and are priced as favourites."""
        entries = [e for lane in self.lanes.values() for e in lane if self._first_heat(e) == stage]
        risen = SEARCH_HEATS[stage - 1].survivors if stage and "vit" in self.lanes else 0
        return [*map(self._price, entries + self.lanes.get("vit", [])[:1] * risen)]

    def _heat_work(self, stage: int, images: float) -> float:
        scored = min(SEARCH_HEATS[stage].validation_images, len(self._rows.validation))
        return sum(images * p.trained + scored * p.predicted for p in self._entrants(stage))

    def _heats_work(self, lengths: list[float]) -> float:
        return sum(self._heat_work(stage, images) for stage, images in enumerate(lengths) if images)

    def _heat_length(self, stage: int, work: float) -> float:
        """The images that each entrant trains on, or 0 if the heat is not worth holding."""
        heat, scoring = SEARCH_HEATS[stage], self._heat_work(stage, 0)
        if not scoring:
            return 0
        afforded = (heat.share * work - scoring) / (self._heat_work(stage, 1) - scoring)
        least = min(SHORTEST_HEAT_STEPS * self.study.batch_size, self._most_images)
        return (
            min(afforded, max(heat.length * self._most_images, least)) if afforded >= least else 0
        )

    def _suffices(self, work: float) -> bool:
        wanted = min(SHORTEST_FINAL_STEPS * self.study.batch_size, self._most_images)
        return work >= wanted * sum(self._price(lane[0]).trained for lane in self.lanes.values())

    @property
    def _most_images(self) -> int:
        return self.study.epochs * len(self._rows.train)

    def _candidate(self, lane: str, entry: Entry, lengths: list[float], work: float) -> Candidate:
        price = self._price(entry)

        def trained(run: Run, images: float, epochs: int) -> Run:
            run = lasting(run, images, epochs)
            rows = self._reached(run.image_passes, run.seed)
            return replace(run, selection=replace(run.selection, train=rows))

        def priced(run: Run) -> Run:
            scoring = run.predicted_images * price.predicted
            return replace(run, work=run.image_passes * price.trained + scoring)

        heats = tuple(
            priced(as_heat(trained(entry.first, images, 1), self.task, SEARCH_HEATS[stage], stage))
            if images and stage >= self._first_heat(entry)
            else None
            for stage, images in enumerate(lengths)
        )
        images = min(work / price.trained, self._most_images)
        final = entry.with_runs(lambda run: priced(trained(run, images, CHECKPOINTS)))
        return Candidate(lane, final, heats, FAVOURITES_ALLOWANCE if _is_favourite(entry) else 1)

    def _reached(self, images: int, seed: int) -> Listed:
        """So many training images, rare classes first."""
        most = min(images, self.study.max_train_images or images)
        return Listed(self.task.manifest, thinned(self.task.manifest, "train", most, seed, True))

    @cached_property
    def _head_entries(self) -> list[Entry]:
        study, backbone = self.study, self.study.frozen_backbone
        if is_other_timm(backbone):
            return self._entries(study.variant("linear", [backbone]))[:1]
        variants = [study.variant(DEPTHS, [backbone], {"quarters": q}) for q in HEAD_QUARTERS]
        return [
            self._entries(variant)[0].named(f"frozen, {quarters} of 4 depths")
            for quarters, variant in zip(HEAD_QUARTERS, variants, strict=True)
        ]

    @property
    def _frozen_price(self) -> float:
        return self._price(self._head_entries[0]).predicted

    def _heads(self, is_raced: bool) -> list[Candidate]:
        """They share one cache, and train in seconds, so their heat is their whole training."""
        if not self.frozen_images:
            return []
        entries = self._head_entries[: None if is_raced else 1]

        def trained(run: Run) -> Run:
            copies = max(self.frozen_images // len(self._rows.train), 1)
            rows = self._reached(self.frozen_images // copies, run.seed)
            recipe = replace(run.recipe, batch_size=HEAD_BATCH, cached_copies=copies, augment=None)
            run = replace(run, selection=replace(run.selection, train=rows), recipe=recipe)
            run = lasting(run, HEAD_STEPS * HEAD_BATCH, CHECKPOINTS)
            return replace(run, work=self.frozen_work / len(entries))

        byes = [None] * (len(SEARCH_HEATS) - 1)
        return [
            Candidate("frozen", head, (*byes, head.first if is_raced else None))
            for head in (entry.with_runs(trained) for entry in entries)
        ]

    def _probe(self, heads: list[Candidate]) -> Run | None:
        if not heads:
            return None
        run = heads[0].entry.first
        whole = run.selection.train
        fewer = np.intersect1d(self._reached(len(whole) // 4, run.seed).rows, whole.indices())
        if len(np.unique(self.task.manifest.targets[fewer], axis=0)) < 2:
            return None
        train = Listed(self.task.manifest, fewer)
        selection = replace(run.selection, train=train, test=Listed(self.task.manifest, NO_ROWS))
        about = f"{run.description}, a quarter of its images"
        return replace(run, selection=selection, description=about, work=self.frozen_work / 100)


def _is_favourite(entry: Entry) -> bool:
    return entry.first.model.method in ("full", "cnn")
