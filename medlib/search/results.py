"""What a race ends in: its finalists' scores, their blend, and the standings of all who ran."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.models.methods import BUILT
from medlib.search.blend import best_blend, frequencies, prior_logits, shifted
from medlib.search.outlook import outlook
from medlib.search.race import Race, learned_prior
from medlib.store import Record
from medlib.tasks.results import Outcome, TaskResults, outcomes_of, tabulate

SAVED = "saved model"


@dataclass(frozen=True, repr=False)
class SearchResults(TaskResults):
    """The first row of `means` is the saved model, and the others are the finalists.

    `race` has each candidate's last round. `outlook` says what more time or images might give.
    """

    race: pd.DataFrame = field(default_factory=pd.DataFrame)
    outlook: list[str] = field(default_factory=list)

    @property
    def failures(self) -> pd.DataFrame:
        """A candidate that diverged has only lost."""
        failures = super().failures
        return failures[~failures.error.str.startswith("diverged")] if self.best() else failures

    def best(self) -> Outcome | None:
        return max(self.outcomes[0], key=lambda o: o.record.validation_score or 0, default=None)


def summarise(
    title: str, race: Race, records: dict[str, Record], runs: pd.DataFrame
) -> SearchResults:
    finalists = [candidate.entry for candidate in race.fields()[-1]]
    found = {entry: outcomes_of(entry, race.store, records) for entry in finalists}
    by_seed = [[*filter(None, outcomes)] for outcomes in zip(*found.values(), strict=True)]
    blends = [_blended(outcomes) if outcomes else None for outcomes in by_seed]
    members = (member for blend in blends if blend for member in blend.members)
    backbones = " + ".join({str(member.entry.columns["backbone"]): None for member in members})
    saved = replace(finalists[0], columns={"backbone": backbones, "method": SAVED})
    blends = [blend and replace(blend, entry=saved) for blend in blends]
    scored = tabulate(title, {saved: blends, **found}, runs)
    return SearchResults(**vars(scored), race=_standings(race), outlook=outlook(race))


def _blended(finalists: list[Outcome]) -> Outcome:
    # A saved model is a backbone by its first member, which should be tuned within its own weights.
    finalists = sorted(finalists, key=lambda one: not BUILT[one.run.model.method].in_place)
    task, store = finalists[0].entry.task, finalists[0].store
    answers = [one.validation_answers for one in finalists]
    priors, targets = [learned_prior(one.run) for one in finalists], answers[0][1]
    places, blend, _ = best_blend([a[0] - p for a, p in zip(answers, priors, strict=True)], targets)
    blend = shifted(blend, -np.dot(blend.weights, [priors[place] for place in places]))
    if task.metric == "accuracy":
        seen = task.manifest.targets[task.manifest.split_rows["train"]], len(blend.biases)
        blend = shifted(blend, prior_logits(*seen))
        blend = replace(blend, frequencies=tuple(frequencies(*seen).tolist()))

    members = [finalists[place] for place in places]
    first, records = members[0], [member.record for member in members]
    score = metrics.score(task.metric, blend.of([answers[place][0] for place in places]), targets)
    sizes = {name: sum(record.sizes[name] for record in records) for name in first.record.sizes}
    seconds = sum(record.seconds for record in records)
    record = Record([{"validation_score": score}], 1, seconds, sizes, first.record.provenance)
    return Outcome(first.entry, first.run, record, store, blend, members)


def _standings(race: Race) -> pd.DataFrame:
    """Finalists first. Scores compare only within a round, where training was equally long."""
    rows, fields = {}, race.fields()
    for stage, left in enumerate(fields):
        for candidate in left:
            for run in candidate.runs_in(stage)[:1]:
                record = race.store.record(run.key)
                rows[candidate] = {
                    "candidate": candidate.name,
                    "backbone": candidate.entry.columns["backbone"],
                    "last_round": stage + 1,
                    "is_finalist": stage + 1 == len(fields),
                    "images_drawn": run.image_passes,
                    "train_images": len(run.selection.train),
                    "validation_images": len(run.selection.validation),
                    "validation_score": record.validation_score if record else None,
                    "validation_loss": race.loss(run),
                    "key": run.key,
                }
    table = pd.DataFrame(rows.values()).replace(np.inf, np.nan)
    return table.sort_values("last_round", ascending=False, kind="stable", ignore_index=True)
