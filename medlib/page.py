"""A study inside a notebook: its parameters from the notebook, its results onto the page."""

import html
import itertools
import re
from collections.abc import Callable
from importlib.resources import files
from types import ModuleType
from typing import Any, ClassVar

from IPython.display import display

from medlib.data import polymnist
from medlib.data.pixels import PixelCache
from medlib.errors import listing, plural
from medlib.report import claims, grids
from medlib.report.explorers import Explorer
from medlib.report.pairs import leaked_pairs
from medlib.report.results import Notes, Results, Table
from medlib.report.style import Plot
from medlib.studies.study import Study

Exhibit = Plot | Table | Notes | Explorer | str | None
INTERVAL = re.compile(r"\((−?[\d.]+) to (−?[\d.]+)\)")


class Page:
    """In a dry run it shows the data and the plan, and skips every result.

    It has `out` to itself until `finish`, and earlier results there stay until then.
    """

    # A cell that is run again makes a new page, which takes the folder over.
    _open: ClassVar["Page | None"] = None

    def __init__(self, study: type[Study], namespace: dict[str, Any]) -> None:
        """`namespace` is the notebook's `globals()`."""
        self.study = study(**_parameters(namespace, study.parameter_type.model_fields))
        self.recording = self.study.recording
        self.results: Results | None = None
        if Page._open:
            Page._open.study.output.abandon()
        Page._open = self
        output, is_dry = self.study.output.__enter__(), self.study.parameters.dry_run
        output.reserve([] if is_dry else _exhibit_files(self.study.name))
        if self.recording:
            self.results = self.study.run()
            banner = self.recording.banner(self.results.runs, self.study.fingerprint())
            _notes(banner, "admonition note")

    def dataset(self) -> None:
        for name, facts in self.study.dataset_facts().items():
            domains = len(facts["domains"])
            where = f" in {domains} domains" * (domains > 1)
            labels = facts["labels"]
            classes = f"{plural(len(labels), 'class')} ({listing(labels, 5, '; ')})"
            headline = f"{name}: {plural(facts['images'], 'image')} of {classes}{where}."
            _notes(Notes(headline, facts["notes"]), fold=bool(self.recording))
        for number, audit in enumerate(self.study.audits, 1):
            self.show(f"twins_{number}", leaked_pairs(audit))

    def examples(self, name: str) -> None:
        """An image of each cell. A recording holds none, but generated ones can be made again."""
        if not self.recording:
            self.show(name, grids.examples(self.study.manifests[0]))
        elif all(facts["generated"] for facts in self.study.dataset_facts().values()):
            cache = PixelCache(self.study.store, self.study.preprocessing)
            self.show(name, grids.examples(polymnist.built_in(cache)))
        else:
            self.show(
                name, "The book holds no image of this dataset. Run the notebook to see some."
            )

    def plan(self) -> None:
        if self.recording:
            about = self.recording.about
            _notes(Notes(f"{about['results']['title']}.", about["notes"]), fold=True)
            return
        _notes(Notes(f"{self.study.title}.", self.study.plan_notes()))
        print(self.study.cost())
        if self.study.parameters.dry_run:
            print("This is a dry run: nothing is trained, and no results follow.")

    def train(self) -> None:
        if not (self.recording or self.study.parameters.dry_run):
            self.results = self.study.run(allow_failures=True)
            runs, failures = self.results.runs, self.results.failures
            done = (
                f"{plural(runs.trained.sum(), 'training')} done now, and "
                f"{(~runs.trained).sum() - len(failures):,} read from the store. They took "
                f"{runs.seconds.sum() / 60:,.1f} minutes of worker time on "
                f"{', '.join(runs.hardware.dropna().unique())}."
            )
            _notes(Notes(done))
        for caveat in self.results.caveats() if self.results else ():
            _table(caveat)

    def show(self, name: str, exhibit: Exhibit) -> None:
        """Figures, tables and notes are also saved in `out` as `name`."""
        if isinstance(exhibit, Plot | Table | Notes) and not self.study.parameters.dry_run:
            with self.study.output as out:
                exhibit.save(out.draft, name)
        if isinstance(exhibit, Plot):
            display(exhibit)
            _show(f'<p class="caption">{html.escape(exhibit.caption)}</p>', exhibit.caption)
        elif isinstance(exhibit, Table):
            _table(exhibit)
        elif isinstance(exhibit, Explorer):
            display(exhibit.widget())
        elif exhibit:
            _notes(exhibit if isinstance(exhibit, Notes) else Notes(exhibit))

    def result(self, name: str, make: Callable[..., Exhibit], **options: Any) -> None:
        """Show `make(results, **options)`, if there are results."""
        if self.results:
            self.show(name, make(self.results, **options))

    def beside(self, recording: str, *makers: Callable[..., Exhibit]) -> None:
        """In the book only: exhibits of another recording of this study, under its own banner."""
        if self.recording:
            Page._open = None
            other = Page(
                type(self.study), {"recorded": recording, "out": self.study.out / recording}
            )
            for make in makers:
                other.result(getattr(make, "func", make).__name__, make)
            other.finish()
            Page._open = self

    def summary(self) -> None:
        if self.results:
            _table(self.results.summary())

    def verdicts(self) -> None:
        if self.recording:
            self.result("verdicts", claims.of_study, recording=self.recording.name)

    def paper_cost(self) -> None:
        if self.recording and (cost := self.recording.about.get("paper_cost")):
            _notes(Notes(f"On this page's data and hardware, the paper preset is {cost}."))

    def finish(self) -> None:
        """Publish `out`, and fail the notebook if a training failed."""
        if self.results:
            self.study.output.replace_results(finished=self.results.failures.empty)
        self.study.output.__exit__(None, None, None)
        if self.results:
            self.results.raise_failures()


def _exhibit_files(study: str) -> list[str]:
    """What the study's notebook saves, read off its source."""
    notebook = files("medlib.notebooks") / f"{study}.py"
    source = notebook.read_text(encoding="utf-8") if notebook.is_file() else ""
    names = re.findall(r'page\.(?:show|result|examples)\(\s*"(\w+)"', source)
    return [f"{name}.{suffix}" for name in [*names, "twins_1"] for suffix in ("png", "pdf", "tex")]


def _parameters(namespace: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    """Known parameters, and any other name set between the parameters cell and the imports.

    papermill only warns of a misspelt parameter, and injects it there like any other.
    """
    from_first = itertools.dropwhile(lambda name: name not in known, namespace)
    before_imports = itertools.takewhile(
        lambda name: not isinstance(namespace[name], ModuleType | type | Page),
        (name for name in from_first if not name.startswith("_")),
    )
    return {name: namespace[name] for name in [*before_imports, *known] if name in namespace}


def _notes(notes: Notes, style: str = "", fold: bool = False) -> None:
    headline = html.escape(notes.headline)
    items = f"<ul>{''.join(f'<li>{html.escape(line)}</li>' for line in notes.lines)}</ul>"
    if not notes.lines:
        markup = f"<p>{headline}</p>"
    elif fold:
        markup = f"<details><summary>{headline}</summary>{items}</details>"
    elif style:
        markup = f'<div class="{style}"><p class="admonition-title">{headline}</p>{items}</div>'
    else:
        markup = f"<p><strong>{headline}</strong></p>{items}"
    _show(markup, str(notes))


def _table(table: Table) -> None:
    if not table.frame.empty:
        options: dict[str, Any] = {"index": False, "na_rep": "", "float_format": "{:.4g}".format}
        markup = INTERVAL.sub(r"(\1&nbsp;to&nbsp;\2)", table.frame.to_html(border=0, **options))
        markup = markup.replace(" ± ", "&nbsp;±&nbsp;")
        caption = f'<p class="caption">{html.escape(table.caption)}</p>'
        _show(
            f'{caption}<div class="scrolls">{markup}</div>',
            f"{table.caption}\n{table.frame.to_string(**options)}",
        )


def _show(markup: str, text: str) -> None:
    # The first two classes keep MathJax away from a label with $ in it.
    markup = f'<div class="tex2jax_ignore mathjax_ignore medlib">{markup}</div>'
    display({"text/html": markup, "text/plain": text}, raw=True)
