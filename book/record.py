"""Record the book's tables: `python -m book.record DATA [NAME ...]`.

DATA is the folder with the datasets that `book/recorded/recordings.toml` lists. Trainings go
through the store, so it can be stopped and run again.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from medlib.book.replay import FOLDER, declarations, declared
from medlib.errors import MedlibError, plural
from medlib.experiment.parameters import Values
from medlib.grid import curves
from medlib.ledger import ABOUT
from medlib.studies import STUDIES
from medlib.sweep.estimate import describe_duration

WORK = Path("results/recording")
HEADLINE = "medmnist_views"  # the recording whose figure opens the README and the book


def located(parameters: Values, data: Path) -> Values:
    """A declaration's parameters, with its datasets' paths and columns."""
    datasets = [declarations()["datasets"][key] for key in parameters["data"]]
    paths = [data / dataset["path"] for dataset in datasets if "path" in dataset]
    columns = {name: value for d in datasets for name, value in d.get("columns", {}).items()}
    return columns | parameters | {"data": paths[0] if len(paths) == 1 else paths or None}


def record(name: str, data: Path) -> None:
    (study, settings), out, folder = declared(name), WORK / name, FOLDER / name
    kind, parameters = STUDIES[study], located(settings, data)
    if (expert := parameters.get("medical_backbone", "")) in declarations()["stand_ins"]:
        tuning = located(declarations()["stand_ins"][expert], data)
        STUDIES["your_task"](**tuning, out=WORK / expert).run()
        parameters["medical_backbone"] = WORK / expert / "model"
    results = kind(**parameters, out=out).run()
    about = json.loads((out / ABOUT).read_text(encoding="utf-8"))
    about["fingerprint"] = kind(**{k: v for k, v in settings.items() if k != "data"}).fingerprint()
    if name == study:
        kept = {k: v for k, v in parameters.items() if k.startswith(("data", "medical", "only"))}
        kept |= {k: v for k, v in parameters.items() if k.endswith("_column")}
        cost = kind(**kept, preset="paper", out=out / "paper").cost(stored_too=True)
        time, trainings = describe_duration(cost.seconds), plural(cost.trainings, "training")
        about["paper_cost"] = f"{trainings}, estimated at {time} on {cost.workers}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for table in about["tables"]:
        shutil.copy(out / f"{table}.csv", folder)
    (folder / ABOUT).write_text(json.dumps(about, indent=1), encoding="utf-8")
    if name == HEADLINE and (plot := curves.auc_by_level(results)):
        (FOLDER / "headline.png").write_bytes(plot.png())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m book.record", description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    try:
        for name in arguments.names or declarations()["recordings"]:
            print(f"Recording {name}", flush=True)
            record(name, arguments.data)
    except MedlibError as error:
        sys.exit(f"medlib: {error}")
