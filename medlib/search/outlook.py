"""Whether more time or more images would help, from pairs of runs on the same validation images."""

import numpy as np

from medlib.report.intervals import Draws, Estimate
from medlib.report.results import with_interval
from medlib.report.scorer import Scorer
from medlib.search.race import Candidate, Race
from medlib.spec import Run
from medlib.tasks.plan import Task

# A finalist that has seen its images this often is short of images, not of time.
ENOUGH_PASSES = 10


def outlook(race: Race) -> list[str]:
    finalists = [one for one in race.fields()[-1] if race.store.record(one.entry.first.key)]
    tuned = [one for one in finalists if one.lane != "frozen"]
    if not tuned:
        return []
    leader = min(tuned, key=lambda one: race.loss(one.entry.first))
    return [_of_time(race, leader), _of_images(race, leader.entry.task)]


def _of_time(race: Race, leader: Candidate) -> str:
    final, task = leader.entry.first, leader.entry.task
    pool, reached = race.pool, len(final.selection.train)
    passes = final.image_passes / pool
    drawn = f"{leader.name} drew {final.image_passes:,} images from {reached:,} training images"
    if reached < pool:
        drawn += f", and left {pool - reached:,} unused"
    if passes >= ENOUGH_PASSES:
        return f"More time is unlikely to help much: {drawn}, {passes:.0f} times each."
    heat = leader.heats[-1]
    if not (heat and race.store.record(heat.key)):
        return f"More time may help, though this search did not measure it: {drawn}."
    gain = _gain(race, task, final, heat)
    changed = _changed(gain, final.image_passes / heat.image_passes)
    return f"{_verdict('time', gain)}: {drawn}. Each doubling since its heat {changed}"


def _of_images(race: Race, task: Task) -> str:
    heads = [one.entry.first for one in race.candidates if one.lane == "frozen"]
    if not (race.probe and all(race.store.record(run.key) for run in (race.probe, heads[0]))):
        return "This search did not measure whether more images would help."
    gain = _gain(race, task, heads[0], race.probe)
    fewer, more = (len(run.selection.train) for run in (race.probe, heads[0]))
    return (
        f"{_verdict('images', gain)}. Under a frozen backbone, each doubling from {fewer:,} to "
        f"{more:,} {_changed(gain, more / fewer)}"
    )


def _gain(race: Race, task: Task, more: Run, less: Run) -> Estimate:
    manifest, runs = task.manifest, (more, less)
    validated = [run.selection.validation.indices() for run in runs]
    if not len(rows := manifest.scored(np.intersect1d(validated[0], validated[1]))):
        return Estimate(np.nan, np.nan, np.nan)
    scorer = Scorer.of(manifest.targets[rows], manifest.units[rows], len(manifest.classes))
    logits = (
        race.store.logits(run.key, "validation")[own.searchsorted(rows)]
        for run, own in zip(runs, validated, strict=True)
    )
    return Draws.stack([scorer.score(task.metric, [own]) for own in logits]).lead(0, 1)


def _verdict(what: str, gain: Estimate) -> str:
    return f"More {what} may help" if gain.low > 0 else f"It is unclear if more {what} would help"


def _changed(gain: Estimate, times: float) -> str:
    if np.isnan(gain.low) or times <= 1:
        return "could not be judged on so few images."
    each = with_interval(*(part / np.log2(times) for part in gain))
    return f"gained {each} points on validation." + (
        " Expect less of the next." if gain.low > 0 else ""
    )
