"""A race on its page. A study that held none has none of these."""

import numpy as np
import pandas as pd

from medlib.report.results import Notes, Table
from medlib.search.results import SearchResults
from medlib.tasks.results import TaskResults


def tried(results: TaskResults) -> Table | None:
    """Only finalists have a score: a short training's would be read as the method's."""
    if not isinstance(results, SearchResults):
        return None
    race, saved = results.race, results.best()
    kept = [member.entry.method for member in saved.members] if saved else []
    fates = {
        "in the saved model": race.candidate.isin(kept),
        "failed": race.key.isin(results.runs.key[results.runs.error != ""]),
        "finalist": race.is_finalist,
    }
    dropped = "dropped after heat " + race.last_round.astype(str)
    fate = np.select(list(fates.values()), list(fates), dropped.to_numpy(str))
    scores = (100 * race.validation_score.astype(float)).round(1).where(race.is_finalist)
    frame = race[["candidate", "backbone"]].assign(fate=fate)
    frame["images drawn"], frame["validation (%)"] = race.images_drawn.map("{:,}".format), scores
    return Table(
        pd.DataFrame(frame),
        "What was tried. A dropped candidate lost a heat on validation, and a short training "
        "does not show how it would do in full. race.csv has each one's figures.",
    )


def outlook(results: TaskResults) -> Notes | None:
    if not (isinstance(results, SearchResults) and results.outlook):
        return None
    return Notes("Would more help?", results.outlook)
