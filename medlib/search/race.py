"""Candidates train briefly in heats, and the leaders go on to train in full.

Who runs in a round follows from the stored results of the rounds before it, so a race that is
started again takes the same course.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from medlib.search.blend import fit_blend, prior_logits
from medlib.spec import Run
from medlib.store import Store
from medlib.tasks.plan import Entry
from medlib.tasks.results import validation_answers


@dataclass(frozen=True, eq=False)
class Candidate:
    """`entry` is its full training, and `heats` its shorter ones, or None where it has a bye.

    In the last heat it competes only within its `lane`. Its loss in a heat is multiplied by
    `allowance`.
    """

    lane: str
    entry: Entry
    heats: tuple[Run | None, ...]
    allowance: float = 1

    @property
    def name(self) -> str:
        return self.entry.method

    @property
    def finals(self) -> list[Run]:
        return [run for runs in self.entry.runs.values() for run in runs]

    def runs_in(self, stage: int) -> list[Run]:
        return self.finals if stage == len(self.heats) else [*filter(None, [self.heats[stage]])]


@dataclass(frozen=True)
class Race:
    """So many `survivors` go on from each heat, and from the last so many of each lane.

    Favourites are listed first. `probe` is the first frozen head on a quarter of its images.
    `notes` say who could not enter, and `pool` is how many training images they may draw on.
    """

    candidates: Sequence[Candidate]
    survivors: tuple[int, ...]
    store: Store
    pool: int
    probe: Run | None = None
    notes: Sequence[str] = ()
    _losses: dict[str, float] = field(default_factory=dict)

    def fields(self) -> list[list[Candidate]]:
        """Who is left in each heat and in the final. Until a heat is run, its favourites lead."""
        fields = [list(self.candidates)]
        for stage, kept in enumerate(self.survivors):
            losses = {
                c: self.loss(run) * c.allowance for c in fields[-1] if (run := c.heats[stage])
            }
            lanes, is_last = defaultdict(list), stage + 1 == len(self.survivors)
            for candidate in sorted(losses, key=losses.__getitem__):
                lanes[candidate.lane if is_last else ""].append(candidate)
            dropped = {candidate for lane in lanes.values() for candidate in lane[kept:]}
            fields.append([candidate for candidate in fields[-1] if candidate not in dropped])
        return fields

    def rounds(self) -> list[list[Run]]:
        rounds = [
            [run for candidate in left for run in candidate.runs_in(stage)]
            for stage, left in enumerate(self.fields())
        ]
        return [*rounds[:-1], rounds[-1] + [*filter(None, [self.probe])]]

    def loss(self, run: Run) -> float:
        """On validation, once calibrated. It tells short trainings apart better than a score."""
        if run.key not in self._losses and self.store.record(run.key):
            logits, targets = validation_answers([run], self.store)
            self._losses[run.key] = fit_blend([logits - learned_prior(run)], targets).loss
        return self._losses.get(run.key, np.inf)


def learned_prior(run: Run) -> np.ndarray:
    """What a run's logits owe to the frequencies of the classes in its training."""
    class_count = len(run.selection.classes)
    if run.recipe.evened or run.recipe.class_weights:
        return np.zeros(class_count)
    return prior_logits(run.selection.train.examples().targets, class_count)
