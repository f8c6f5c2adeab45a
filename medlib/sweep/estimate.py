"""How long some runs will take on this machine."""

import json
import math
import platform
from collections.abc import Sequence

from medlib.errors import InputError, RunError
from medlib.spec import NUMERICS_VERSION, Run, digest_of, settings
from medlib.store import Store, publishing
from medlib.sweep.pool import Worker


def estimate_seconds(runs: Sequence[Run], store: Store, devices: list[str]) -> float:
    examples = {(run.model, run.recipe.preprocessing): run for run in runs}
    with Worker(devices[0]) as worker:
        paces = {kind: _pace(run, store, worker) for kind, run in examples.items()}
    costs, caches = [0.0], {}
    for run in runs:
        pace, rows, recipe = paces[run.model, run.recipe.preprocessing], run.selection, run.recipe
        epoch = (
            pace["step"] * math.ceil(len(rows.train) / recipe.batch_size)
            + pace["training_image"] * len(rows.train)
            + pace["predicted_image"] * len(rows.validation)
        )
        costs.append(pace["run"] + epoch * recipe.epochs + pace["predicted_image"] * len(rows.test))
        if views := recipe.cached_views:
            images = views * len(rows.train) + len(rows.validation) + len(rows.test)
            caches[run.model, rows.train.digest] = pace["cached_image"] * images
    return max((sum(costs) + sum(caches.values())) / len(devices), max(costs))


def describe_duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _pace(run: Run, store: Store, worker: Worker) -> dict[str, float]:
    """Timed once for each machine, model and image size."""
    kind = settings(run.model), settings(run.recipe.preprocessing)
    key = digest_of(NUMERICS_VERSION, platform.node(), worker.device, kind)
    path = store.folder("paces") / f"{key}.json"
    with store.lock(key):
        if not path.exists():
            try:
                pace = worker.ask("pace", run.job())
            except RunError as error:
                raise InputError(
                    f"backbone: {run.model.backbones[0].name} does not run at "
                    f"{run.recipe.preprocessing.input_size} px on {worker.device} ({error})"
                ) from None
            with publishing(path) as partial:
                partial.write_text(json.dumps(pace))
    return json.loads(path.read_text())
