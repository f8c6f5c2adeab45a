"""The scores of an adaptation study, with paired intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.digests import digest_of
from medlib.report.intervals import SIZES, Draws, image_weights
from medlib.report.results import (
    Results,
    Table,
    metric_name,
    seed_notes,
    with_interval,
    with_spread,
)
from medlib.report.scorer import Scorer
from medlib.spec import Blend, Run
from medlib.squares import Squares
from medlib.store import Record, Store, best_on_validation
from medlib.tasks.plan import Entry, Task
from medlib.validation.scored import Scored

# The accounting behind most of Med-VTAB's "Total Params": VTAB-1k's tasks and their classes.
PAPER_TASKS, PAPER_CLASSES = 19, 940


@dataclass(frozen=True)
class Outcome:
    """An entry's run for one seed, at the learning rate that validation chose.

    Only the outcome of a race has a `blend`, of the finalists that are its `members`.
    """

    entry: Entry
    run: Run
    record: Record
    store: Store
    blend: Blend | None = None
    members: Sequence[Outcome] = ()

    @property
    def runs(self) -> list[Run]:
        return [member.run for member in self.members or [self]]

    @property
    def key(self) -> str:
        return digest_of([run.key for run in self.runs]) if self.blend else self.run.key

    @property
    def assumes_even_classes(self) -> bool:
        if self.blend:
            return self.entry.task.metric != "accuracy"
        return self.run.recipe.class_weights

    @property
    def targets(self) -> np.ndarray:
        return self.entry.task.manifest.targets[self.entry.scored]

    @property
    def logits(self) -> np.ndarray:
        tested = self.run.selection.test.indices().searchsorted(self.entry.scored)
        return _logits(self.runs, "test", self.store, self.blend)[tested]

    @property
    def validation_answers(self) -> tuple[np.ndarray, np.ndarray]:
        return validation_answers(self.runs, self.store, self.blend)


def validation_answers(
    runs: Sequence[Run], store: Store, blend: Blend | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Logits and targets, one for each image or volume."""
    examples = runs[0].selection.validation.examples()
    scored = examples.scored()
    return _logits(runs, "validation", store, blend)[scored], examples.targets[scored]


def _logits(runs: Sequence[Run], split: str, store: Store, blend: Blend | None) -> np.ndarray:
    logits = [store.logits(run.key, split) for run in runs]
    return blend.of(logits) if blend else logits[0]


@dataclass(frozen=True)
class Fold:
    """Its images' answers, the model that was `chosen` for it, and the classes that that lacked."""

    scored: Scored
    chosen: str
    untrained: list[str]


@dataclass(frozen=True, repr=False)
class TaskResults(Results):
    """`means` and `recalls` average over seeds, with 95% intervals from `low` to `high`.

    Row i of `means` is the entry of `outcomes[i]`, which is empty if a seed failed. `draws` has
    each row of `scores` under each bootstrap weighting. `columns` name an entry, and `kinds` say
    what images each task has. A recording has no `entries` and no `outcomes`. Only `your_task`
    has its saved model's answers on test, `tested`, and may have `folds`.
    """

    means: pd.DataFrame
    recalls: pd.DataFrame
    draws: pd.DataFrame
    gates: pd.DataFrame
    columns: list[str]
    kinds: dict[str, str]
    entries: Sequence[Entry] = field(default=(), compare=False)
    outcomes: Sequence[Sequence[Outcome]] = field(default=(), compare=False)
    tested: Scored | None = field(default=None, compare=False)
    folds: Mapping[str, Fold] = field(default_factory=dict, compare=False)

    @cached_property
    def scored(self) -> Scored | None:
        """The answers that a study reports: out of fold, or else those on its test split."""
        if not self.folds:
            return self.tested
        [name], parts = self.kinds, [fold.scored for fold in self.folds.values()]
        return Scored.joined(f"{name}, out of fold", parts)

    @property
    def axes(self) -> list[str]:
        """The columns that it takes to tell the rows apart."""
        axes = [a for a in ("task", *self.columns) if self.means[a].nunique() > 1]
        others = [axis for axis in axes if axis != "backbone"]
        if "method" in others and not self.means.duplicated(others).any():
            return others
        return axes or ["method"]

    @cached_property
    def resampled(self) -> Draws:
        """Each row of `means`. Tables of format 1 mixed the seeds into one, and kept no sizes."""
        values = self.draws.filter(regex="^draw_").to_numpy(float)
        values = values.reshape(len(self.means), -1, values.shape[-1])
        sizes = self.draws.reindex(columns=list(SIZES), fill_value=0).to_numpy(float)
        return Draws(values, sizes[:: values.shape[1]])

    def leads(
        self,
        within: Sequence[str],
        reference: Callable[[pd.DataFrame], int] = lambda group: group.index[0],
        chosen: bool = False,
    ) -> pd.DataFrame:
        """`means` with each row's lead over its group's `reference`, by default its first row.

        A group's intervals all hold at once. They are wider if the reference was `chosen` for its
        scores, since it may owe those to the luck of its seeds.
        """
        table = self.means.assign(lead=np.nan, lead_low=np.nan, lead_high=np.nan, reference=0)
        general = table.backbone.str.partition(" + ")[0]
        keys = [general if name == "backbone" else table[name] for name in within]
        for _, group in table.groupby(keys, sort=False):
            table.loc[group.index, "reference"] = against = reference(group)
            if others := [row for row in group.index if row != against]:
                questions = 2 * len(others) - 1 if chosen else len(others)
                leads = self.resampled.leads(others, [against] * len(others), questions)
                table.loc[others, ["lead", "lead_low", "lead_high"]] = np.column_stack(leads)
        return table

    def best(self) -> Outcome | None:
        """The entry with the best mean on validation, the smaller in a tie, and its best seed."""
        finished = self.means[list(map(bool, self.outcomes))].fillna({"validation_score": 0})
        if finished.empty:
            return None
        ranked = finished.sort_values(
            ["validation_score", "trainable_params"], ascending=[False, True]
        )
        return max(self.outcomes[ranked.index[0]], key=lambda o: o.record.validation_score or 0)

    def summary(self) -> Table:
        means = self.means
        frame = means[[*self.axes, "metric"] if means.metric.nunique() > 1 else self.axes].assign(
            score=list(map(with_interval, means.score, means.low, means.high, strict=True)),
            balanced=list(
                map(with_spread, means.balanced_accuracy, means.balanced_accuracy_sd, strict=True)
            ),
            trainable=means.trainable_params.map("{:,.0f}".format, na_action="ignore"),
            total=means.total_x.map("{:.2f}X".format, na_action="ignore"),
            seconds=means.seconds.round(),
            MB=means.peak_megabytes.round(),
        )
        spread, caveat = seed_notes(self.seeds)
        return Table(
            frame,
            f"Test {metric_names(means)} (%) with 95% intervals, and balanced accuracy{spread}"
            f"{caveat} Then trainable parameters; storage for {PAPER_TASKS} tasks in backbones, as "
            "the paper counts it; and one training's time and the tensors alive at its peak.",
        )


def metric_names(means: pd.DataFrame) -> str:
    return " or ".join(map(metric_name, means.metric.unique()))


def outcomes_of(entry: Entry, store: Store, records: dict[str, Record]) -> list[Outcome | None]:
    """By seed. None stands for one with no finished run."""
    runs = (best_on_validation(runs, records) for runs in entry.runs.values())
    return [Outcome(entry, run, records[run.key], store) if run else None for run in runs]


def tabulate(
    title: str, by_entry: Mapping[Entry, Sequence[Outcome | None]], runs: pd.DataFrame
) -> TaskResults:
    """A seed with no finished run has a blank score, and so has its entry."""
    entries = list(by_entry)

    @lru_cache(maxsize=1)
    def weights_of(task: Task) -> tuple[np.ndarray, np.ndarray]:
        rows = np.unique(np.concatenate([entry.scored for entry in entries if entry.task is task]))
        return rows, image_weights(task.manifest.units[rows])

    scores, means, recalls, outcomes, draws = [], [], [], [], []
    for entry, found in by_entry.items():
        task, named = entry.task, {"task": entry.task.name, **entry.columns}
        logits = [outcome.logits if outcome else None for outcome in found]
        rows, weights = weights_of(task)
        test = Scorer(
            task.manifest.targets[entry.scored],
            task.manifest.units[entry.scored],
            len(task.manifest.classes),
            weights[:, rows.searchsorted(entry.scored)],
        )
        table = pd.DataFrame(
            named | {"seed": seed, "metric": task.metric} | (_facts(outcome) if outcome else {})
            for seed, outcome in zip(entry.runs, found, strict=True)
        ).reindex(columns=[*named, "seed", "metric", *FACTS])
        draws.append(test.score(task.metric, logits))
        _, low, high = draws[-1].estimate()
        scores.append(table)
        means.append(named | _mean(table) | {"low": low, "high": high})
        recalls += [
            named | {"label": label, "recall": recall, "low": low, "high": high}
            for label, recall, low, high in zip(
                task.manifest.classes, *test.recalls(logits).estimate(), strict=True
            )
        ]
        outcomes.append([outcome for outcome in found if outcome] if all(found) else [])
    tables = pd.concat(scores, ignore_index=True), pd.DataFrame(means), pd.DataFrame(recalls)
    resampled = draws_table(Draws.stack(draws))
    kinds = {entry.task.name: _kind(entry.task) for entry in entries}
    columns, gates = list(entries[0].columns), _gates(outcomes)
    return TaskResults(title, runs, *tables, resampled, gates, columns, kinds, entries, outcomes)


def draws_table(draws: Draws) -> pd.DataFrame:
    _, seeds, weightings = draws.values.shape
    values = pd.DataFrame(draws.values.reshape(-1, weightings).round(5)).add_prefix("draw_")
    return values.join(pd.DataFrame(draws.sizes.repeat(seeds, axis=0), columns=list(SIZES)))


def _gates(outcomes: Sequence[Sequence[Outcome]]) -> pd.DataFrame:
    """A row for each feature of each gate. The output's gate has the highest number."""
    return pd.DataFrame(
        [
            (o.entry.task.name, o.entry.columns["backbone"], o.run.seed, gate, round(share, 5))
            for of_entry in outcomes
            for o in of_entry
            for gate, shares in enumerate(o.record.diagnostics.get("gates", []), 1)
            for share in shares
        ],
        columns=["task", "backbone", "seed", "gate", "share"],
    )


def _kind(task: Task) -> str:
    if task.manifest.modality == "X-ray":
        return "X-ray"
    return "colour" if Squares(task.manifest.pixels).shape[-1] == 3 else "grey"


def total_params(sizes: dict[str, int], tasks: int, classes: int) -> float:
    """Storage for so many tasks with so many classes in all, in backbones: the paper's X.

    As in the paper, a second frozen backbone is not counted.
    """
    each, backbone = sizes["trainable"] - sizes["head"], sizes["backbone"]
    shared = 0 if each == backbone else backbone
    return (shared + tasks * each + (sizes["width"] + 1) * classes) / backbone


FACTS = (
    *("score", "trainable_params", "balanced_accuracy", "validation_score", "total_x"),
    *("seconds", "peak_megabytes", "learning_rate", "key"),
)


def _facts(outcome: Outcome) -> dict:
    logits, targets = outcome.logits, outcome.targets
    record, sizes = outcome.record, outcome.record.sizes
    values = (
        metrics.score(outcome.entry.task.metric, logits, targets),
        sizes["trainable"],
        metrics.score("balanced_accuracy", logits, targets),
        record.validation_score,
        total_params(sizes, PAPER_TASKS, PAPER_CLASSES),
        record.seconds,
        sizes["peak_bytes"] / 1e6,
        outcome.run.recipe.learning_rate,
        outcome.key,
    )
    return dict(zip(FACTS, values, strict=True))


def _mean(by_seed: pd.DataFrame) -> dict:
    numbers = by_seed[list(FACTS[:-2])].astype(float)
    spreads = numbers[["score", "balanced_accuracy"]].std(skipna=False).add_suffix("_sd")
    about = {"metric": by_seed.metric.iloc[0], "seeds": len(by_seed)}
    return about | numbers.mean(skipna=False).to_dict() | spreads.to_dict()
