"""A study inside a notebook: its parameters from the notebook, its exhibits into `out`."""

import ast
import re
from collections.abc import Callable
from contextlib import ExitStack
from importlib.resources import files
from typing import Any, ClassVar

from IPython import get_ipython
from IPython.display import display

from medlib.book import claims
from medlib.book.replay import Replay, made
from medlib.book.source import Code
from medlib.data.pixels import PixelCache
from medlib.data.readers import polymnist
from medlib.errors import InputError, plural
from medlib.experiment.parameters import Values
from medlib.experiment.study import WHERE_AND_HOW
from medlib.grid import figures
from medlib.report.pairs import pairs
from medlib.report.results import Notes, Results, Table
from medlib.report.style import Plot
from medlib.workers import kept_warm

SUFFIXES = {
    "figure": ("png", "pdf"),
    "examples": ("png", "pdf"),
    "table": ("csv", "tex"),
    "notes": ("txt",),
}


def parameters() -> Values:
    """What the cells headed `# Parameters` have set: the notebook's own, and papermill's.

    papermill only warns of a misspelt parameter. This hands it to the study, which refuses it.
    """
    if not (shell := get_ipython()):
        raise InputError("parameters() reads a notebook's cells. In a script, give them by name.")
    cells = [cell for cell in shell.user_ns["In"] if re.search("^# Parameters", cell, re.M)]
    nodes = (
        node for cell in cells for node in ast.parse(cell).body if isinstance(node, ast.Assign)
    )
    names = [name.id for node in nodes for name in node.targets if isinstance(name, ast.Name)]
    return {name: shell.user_ns[name] for name in names if shell.user_ns.get(name) is not None}


class Page:
    """It has `out` to itself until `finish`, and earlier results there stay until then."""

    # A cell that is run again makes a new page, which takes the folder over.
    _latest: ClassVar[Page | None] = None
    study: Any
    _workers: ExitStack

    def __init__(self, study: Any) -> None:
        if Page._latest:
            Page._latest.study.output.abandon()
            Page._latest._workers.close()
        self._workers = ExitStack()
        # Workers import torch while this process reads the images.
        is_local = not isinstance(study, Replay) and study.workers is None and not study.slurm
        self._workers.enter_context(kept_warm(ahead=2 if is_local else 0))
        Page._latest, self.study = self, study
        self.replay = study if isinstance(study, Replay) else None
        if shell := get_ipython():
            transformers = shell.input_transformers_post
            transformers[:] = [one for one in transformers if one is not _skip_results]
            transformers += [_skip_results] if study.dry_run else []
        study.output.__enter__().reserve([] if study.dry_run else _exhibit_files(study.name))
        self.show(self.replay and self.replay.banner())

    def show(self, *exhibits: Any) -> None:
        for exhibit in filter(None, exhibits):
            display(Notes(exhibit) if isinstance(exhibit, str) else exhibit)
            if isinstance(exhibit, Plot):
                display(Notes(exhibit.caption, look="caption"))

    def figure(self, name: str, exhibit: Plot | Table | Notes | None) -> None:
        """Show it, and save it in `out` under this name."""
        if exhibit and not self.study.dry_run:
            with self.study.output as out:
                exhibit.save(out.draft, name)
        self.show(exhibit)

    table = notes = figure

    def design(self) -> None:
        """The study as a call, with all that its preset has filled in."""
        study = self.replay.study if self.replay else self.study
        chosen = study.as_json(WHERE_AND_HOW).items()
        lines = [f"    {k}={v!r}," for k, v in chosen if k in study.model_fields_set]
        self.show(Code("\n".join([f"{type(study).__name__}(", *lines, ")"])))

    def dataset(self) -> None:
        self.show(*self.study.about_data())
        for number, audit in enumerate(self.study.audits, 1):
            caption = "Training images, and below them their twins in validation or test."
            self.figure(f"twins_{number}", pairs((audit.manifest,) * 2, audit.pairs(), caption))

    def examples(self, name: str) -> None:
        """An image of each cell. A recording holds none, but generated ones can be made again."""
        if not self.replay:
            self.figure(name, figures.examples(self.study.manifest))
        elif all(facts["generated"] for facts in self.study.dataset_facts().values()):
            cache = PixelCache(self.study.store, self.study.preprocessing)
            self.figure(name, figures.examples(polymnist.built_in(cache)))
        else:
            self.show("The book holds no image of this dataset. A run on the data shows some.")

    def plan(self) -> None:
        self.show(self.study.about_plan())
        if not self.replay:
            print(self.study.cost())
        if self.study.dry_run:
            print("This is a dry run: nothing is trained, and cells that need results are skipped.")
            self.study.output.__exit__(None, None, None)

    def trainings(self, results: Results) -> None:
        """What was trained, and what a reader must see before any result."""
        runs = results.runs
        if not self.replay:
            self.show(
                f"{plural(runs.trained.sum(), 'training')} done now, and "
                f"{(~runs.trained).sum() - len(results.failures):,} read from the store. They took "
                f"{runs.seconds.sum() / 60:,.1f} minutes of worker time on "
                f"{', '.join(runs.hardware.dropna().unique())}."
            )
        self.show(*(caveat for caveat in results.caveats() if len(caveat.frame)))

    def beside(self, recording: str, *makers: Callable[..., Plot | Table | None]) -> None:
        """In the book only: exhibits of another recording of this study, under its own banner."""
        if self.replay and recording not in made():
            self.show(f"The recording {recording} has its design, and is yet to be made.")
        elif self.replay:
            other = Replay(type(self.replay.study), recording, {"out": self.study.out / recording})
            self.show(other.banner())
            with other.output as out:
                for make in makers:
                    if exhibit := make(other.run()):
                        exhibit.save(out.draft, make.__name__)
                        self.show(exhibit)

    def verdicts(self, results: Results) -> None:
        if self.replay:
            self.table("verdicts", claims.of_study(results, self.replay.recording))

    def paper_cost(self) -> None:
        if self.replay and (cost := self.replay.about.get("paper_cost")):
            self.show(f"On this page's data and hardware, the paper preset is {cost}.")

    def finish(self, results: Results) -> None:
        """Publish `out`, and fail the notebook if a training failed."""
        self._workers.close()
        self.study.output.replace_results(finished=results.failures.empty)
        self.study.output.__exit__(None, None, None)
        results.raise_failures()


def _skip_results(lines: list[str]) -> list[str]:
    """In a dry run, IPython passes each cell through this."""
    names = {node.id for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.Name)}
    return [] if "results" in names else lines


def _exhibit_files(study: str) -> list[str]:
    """What the study's notebook saves, read off its source."""
    notebook = files("medlib.notebooks") / f"{study}.py"
    source = notebook.read_text(encoding="utf-8") if notebook.is_file() else ""
    found = [("figure", "twins_1"), *re.findall(r'page\.(\w+)\(\s*"(\w+)"', source)]
    return [f"{name}.{suffix}" for kind, name in found for suffix in SUFFIXES.get(kind, ())]
