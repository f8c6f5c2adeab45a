"""What a grid study means for its user: which model to use, and where more images would help."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from medlib.errors import plural
from medlib.grid.filled import Filled
from medlib.grid.plan import ADDITIVE, POOLED, SPECIALIZED, UNLABELLED, Amount, Plan
from medlib.grid.results import GridResults
from medlib.grid.saved_score import saved_score
from medlib.grid.scores import ALL_CELLS
from medlib.report.intervals import Draws, Estimate, Strata, image_weights
from medlib.report.results import Notes, Table, rows_where, seed_notes, with_interval
from medlib.spec import Candidates, Run
from medlib.store import Record, Store, best_on_validation

NEAR_ENOUGH, WEAKEST_CELLS = 0.05, 5
# With fewer test images a recall may be 20 points out, and its cell gets no advice.
FEWEST_TEST_IMAGES = 20
Finalists = dict[str, list[list[Candidates]]]


@dataclass(frozen=True)
class Recommendation:
    """`runs` has a specialist for each domain's name, or the one pooled model under "".

    `scores` are sentences on how these very runs do. `filler` is a run that fills empty cells.
    """

    series: str
    model: str
    runs: dict[str, Run]
    reason: str
    scores: list[str]
    filler: Run | None = None


def finalists(plan: Plan) -> dict[str, Finalists]:
    """By series, of which each method has one."""
    ascending = sorted(plan.design.amounts, key=lambda amount: amount.train.sum())
    largest = {amount.columns.get("method"): amount for amount in ascending}
    return {amount.series: _finalists_at(plan, amount) for amount in largest.values()}


def _finalists_at(plan: Plan, most: Amount) -> Finalists:
    """At level 0: each model's parts, for each seed. Pooled models come first.

    Specialists are left out if they are upsampled, with images that the others were denied, or if
    some domain has none.
    """
    design = plan.design
    found = {}
    for name in sorted(design.models, key=lambda n: (not design.models[n].pooled, n != POOLED)):
        by_seed = [
            max((plan.trials.get((name, most, 0, seed, c), []) for c in design.held_cells), key=len)
            for seed in design.seeds
        ]
        needed = 1 if design.models[name].pooled else len(design.manifest.domains)
        if min(map(len, by_seed)) >= needed and not design.models[name].upsampled:
            found[name] = by_seed
    return found


def recommend(plan: Plan, store: Store, records: dict[str, Record]) -> Recommendation | None:
    """The first finalist, unless another's mean cell recall on validation is clearly higher.

    Of several methods, that is within the one whose first finalist does best.
    Each specialist has chosen its own epoch on these images, which flatters it a little.
    """

    def on_validation(series: str) -> float:
        by_seed = next(iter(by_series[series].values()), [])
        runs = [best_on_validation(parts[0], records) for parts in by_seed]
        return sum(records[run.key].validation_score or 0 for run in runs if run)

    manifest, by_series = plan.design.manifest, finalists(plan)
    entered = by_series[series := max(by_series, key=on_validation)]
    searches = [c for by_seed in entered.values() for parts in by_seed for c in parts]
    if not searches or not all(best_on_validation(c, records) for c in searches):
        return None
    chosen = {
        name: [[run for c in parts if (run := best_on_validation(c, records))] for parts in by_seed]
        for name, by_seed in entered.items()
    }
    # (seeds, the manifest's rows): 1 where right, and blank where a model has no answer.
    hits = {name: np.full((len(runs), len(manifest.rows)), np.nan) for name, runs in chosen.items()}
    for name, by_seed in chosen.items():
        for of_seed, runs in zip(hits[name], by_seed, strict=True):
            for run in runs:
                rows = run.selection.validation.indices()
                right = store.predicted(run.key, "validation") == manifest.targets[rows]
                of_seed[manifest.scored(rows)] = right[run.selection.validation.examples().scored()]
    first, *rivals = chosen
    winner, reason = first, "no other model is clearly better on validation"
    if not rivals:
        reason = "it is the only one here that covers every domain"
    elif draws := _mean_cell_recalls(np.stack(list(hits.values())), plan):
        leads = draws.leads(range(1, len(hits)), [0] * len(rivals))
        if leads.low[best := np.nan_to_num(leads.low).argmax()] > 0:
            lead = with_interval(*(part[best] for part in leads))
            winner, reason = rivals[best], f"on validation it leads {first} by {lead} points"

    def best_seed(name: str) -> list[Run]:
        return max(
            chosen[name], key=lambda rs: sum(records[r.key].validation_score or 0 for r in rs)
        )

    # Validation has no image of an empty cell, so it could only count against filling one.
    filler = next((name for name in (UNLABELLED, ADDITIVE) if name in chosen), None)
    filling = best_seed(filler)[0] if filler else None
    if filler and filling and records[filling.key].filled_cells:
        winner, reason = filler, "it fills cells that have no label"
    seed_runs = best_seed(winner)
    scores = saved_score(manifest, store, seed_runs)
    if plan.design.models[winner].pooled:
        return Recommendation(series, winner, {"": seed_runs[0]}, reason, scores, filling)
    domains = (manifest.domains[run.selection.train.examples().domains[0]] for run in seed_runs)
    return Recommendation(
        series, winner, dict(zip(domains, seed_runs, strict=True)), reason, scores, filling
    )


def answer(
    results: GridResults, recommendation: Recommendation | None, filled: Filled | None = None
) -> Notes:
    """Test scores describe the choice. They do not make it."""
    series = recommendation.series if recommendation else next(iter(results.x_labels))
    most = results.accuracy.x.max()
    table = rows_where(results.differences, series=series, x=most, view=ALL_CELLS)
    table = table[(table.leader == POOLED) | (table.model == POOLED)]
    table = table.sort_values("model", key=lambda names: names != SPECIALIZED, kind="stable")
    lines, highest = [], table.ood_level.max()
    for level, metric, scene in (
        (0, "id_accuracy", "With no cell held out"),
        (highest or None, "ood_accuracy", f"On a cell that lacks {highest:g}% of its images"),
    ):
        for row in rows_where(table, ood_level=level, metric=metric).itertuples():
            found = Estimate(row.mean, row.low, row.high)
            lines.append(f"{scene}, {_lead(row.leader, row.model, found, results.seeds)}.")
    if highest > 0 and (recall := _pooled_recall(results, series, most, highest)):
        lines.append(recall)
    lines.append(f"Brackets hold 95% intervals.{seed_notes(results.seeds)[1]}")
    if not recommendation:
        return Notes("No model is saved: that takes finished trainings at level 0.", lines)
    pooled = "" in recommendation.runs
    saved = "as model/" if pooled else "under model/, in a folder for each domain"
    lines.append(
        f"It was trained on {most:g}% of the training images, and is saved {saved}, for "
        "the command medlib predict."
    )
    if most < 100:
        lines[-1] += " Add 100 to sampling_percents to use them all."
    lines = recommendation.scores + lines
    if filled:
        about_cells = filled.notes()
        lines = [about_cells.headline, *about_cells.lines, *lines]
    if len(results.x_labels) > 1:
        lines.insert(0, f"Of the methods, validation chose {series}, and these lines are of that.")
    choice = f"the {recommendation.model} model, since {recommendation.reason}."
    if results.seeds < 2:
        lines.append("Whether pooling is better in general takes three seeds or more to say.")
        return Notes(f"Of the models trained here, use {choice}", lines)
    return Notes(f"{'Pool' if pooled else 'Specialise'}: use {choice}", lines)


def weakest_cells(results: GridResults, recommendation: Recommendation | None) -> Table | None:
    if not recommendation:
        return None
    cells = rows_where(results.cells, series=recommendation.series, model=recommendation.model)
    most, rows = cells.x.max(), []
    full = rows_where(cells, x=most, ood_level=0)
    is_thin = full.test_images < FEWEST_TEST_IMAGES
    for cell in full[~is_thin].nsmallest(WEAKEST_CELLS, "recall").itertuples():
        own = rows_where(cells, label=cell.label, domain=cell.domain)
        alone = len(own[own.x == most]) > 1
        curve = own[own.x == most] if alone else own[own.ood_level == 0]
        rows.append(
            {
                "label": cell.label,
                "domain": cell.domain,
                "recall (%)": round(100 * cell.recall),
                "test images": cell.test_images,
                "training images": cell.train_images,
                "images needed": images_needed(
                    curve.train_images.to_numpy(), curve.recall.to_numpy()
                ),
                "when thinning": "this cell alone" if alone else "every cell",
            }
        )
    thin = (
        f"Left out, with under {FEWEST_TEST_IMAGES} test images: {plural(is_thin.sum(), 'cell')}."
    )
    if not rows:
        return Table(pd.DataFrame(columns=["label", "domain"]), f"No cell can be judged. {thin}")
    return Table(
        pd.DataFrame(rows),
        f"The {recommendation.model} model's weakest cells, and the training images that each "
        f"needs to come within {100 * NEAR_ENOUGH:.0f} points of this recall. That figure is "
        "interpolated between the two sizes in brackets, and more ood_levels would narrow them."
        + (f" {thin}" if is_thin.any() else ""),
    )


def images_needed(images: np.ndarray, recalls: np.ndarray) -> str:
    """Where the line through these points last rises to near its final value."""
    curve = pd.Series(recalls).groupby(images).mean()
    if len(curve) < 2:
        return "not measured"
    enough = curve.iloc[-1] - NEAR_ENOUGH
    if not len(short := np.flatnonzero(curve < enough)):
        return f"{curve.index[0]:,} or fewer" if curve.index[0] else "none"
    last = curve.iloc[short[-1] :][:2]
    return (
        f"about {np.interp(enough, last, last.index):,.0f} ({last.index[0]:,} to {last.index[1]:,})"
    )


def _mean_cell_recalls(hits: np.ndarray, plan: Plan) -> Draws | None:
    """`hits` are (models, seeds, rows). Seeds may have drawn different validation images."""
    known = ~np.isnan(hits).any(axis=0)
    manifest, rows = plan.design.manifest, np.flatnonzero(known.any(axis=0))
    if not known.any(axis=1).all():
        return None
    cells, units = manifest.cells[rows], manifest.units[rows]
    weights = image_weights(units, cells).T
    values = (np.nan_to_num(hits) * known)[..., rows] @ weights / (known[:, rows] @ weights)
    return Draws.of(values, Strata.of(units, cells[:, None] == np.unique(cells)))


def _lead(leader: str, rival: str, found: Estimate, seeds: int) -> str:
    """One seed speaks of the models that it trained, and not of pooling."""
    one, other = (
        "pooling" if name == POOLED and seeds > 1 else f"the {name} model"
        for name in (leader, rival)
    )
    mean, low, high = found
    if np.isnan(mean):
        return f"{one} cannot be compared with {other}"
    if mean < 0:
        one, other, mean, low, high = other, one, -mean, -high, -low
    lead = f"{with_interval(mean, low, high)} points"
    if np.isnan(low):
        return f"{one} leads {other} by {lead}, on too few test patients to say how surely"
    if low <= 0:
        return f"there is no clear difference on test: {one} leads {other} by {lead}"
    if seeds > 1:
        return f"{one} beats {other} on test by {lead}"
    return f"in this one training, {one} is ahead of {other} on test by {lead}"


def _pooled_recall(results: GridResults, series: str, x: float, level: float) -> str:
    table = rows_where(
        results.accuracy, series=series, x=x, view=ALL_CELLS, ood_level=level, model=POOLED
    )
    table = table.dropna(subset="mean").set_index("metric")
    if not {"ood_accuracy", "id_same_domain"} <= set(table.index):
        return ""
    recall, chance = table.loc["ood_accuracy"], 1 / results.class_count
    sides = {
        "against": np.isnan(recall.low),
        "which is above": recall.low > chance,
        "which is below": recall.high < chance,
        "which is not clearly off": True,
    }
    side = next(phrase for phrase, holds in sides.items() if holds)
    return (
        f"The pooled model recalls {with_interval(recall['mean'], recall.low, recall.high)} "
        f"percent of such a cell, {side} the {100 * chance:.0f}% of chance, and "
        f"{100 * table['mean']['id_same_domain']:.1f}% of that domain's other classes."
    )
