"""A study inside a notebook: its parameters from the notebook, its results onto the page."""

import html
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import pandas as pd
from IPython.display import display

from medlib.errors import plural
from medlib.report.grid_results import GridResults
from medlib.report.style import Plot
from medlib.studies.grid import GridStudy


class Page:
    """In a dry run it shows the data and the plan, and skips every result."""

    def __init__(self, study: type[GridStudy], namespace: dict[str, Any]) -> None:
        """`namespace` is the notebook's `globals()`."""
        self.study = study(**_parameters(namespace, study.parameter_type.model_fields))
        self.results: GridResults | None = None

    def dataset(self) -> None:
        manifest = self.study.manifest
        classes, domains = manifest.shape
        _say(
            f"{manifest.name}: {plural(len(manifest.rows), 'image')} of {plural(classes, 'class')} "
            f"in {plural(domains, 'domain')}.",
            manifest.notes,
        )

    def plan(self) -> None:
        _say(f"{self.study.title}.", self.study.plan_notes())
        print(self.study.cost())
        if self.study.parameters.dry_run:
            print("This is a dry run: nothing is trained, and no results follow.")

    def train(self) -> None:
        if self.study.parameters.dry_run:
            return
        self.results = results = self.study.run(allow_failures=True)
        runs = results.runs
        _say(
            f"{plural(runs.trained.sum(), 'training')} done now, and "
            f"{(~runs.trained).sum() - len(results.failures):,} read from the store. They took "
            f"{runs.seconds.sum() / 60:,.1f} minutes of worker time on "
            f"{', '.join(runs.hardware.dropna().unique())}."
        )
        _table(results.failures.head(20), "These trainings failed. What needs them is left blank.")
        _table(results.gap_counts(), "These trials are in no average. gaps.csv lists each of them.")

    def figure(self, name: str, plot: Plot | None) -> None:
        """Show a figure, and save it in `out`."""
        if plot is None:
            return
        if not self.study.parameters.dry_run:
            plot.save(self.study.out, name)
        display(plot)
        _show(f"<p><em>{html.escape(plot.caption)}</em></p>", plot.caption)

    def result(self, name: str, draw: Callable[..., Plot | None], **options: Any) -> None:
        """Draw a figure of the results."""
        if self.results:
            self.figure(name, draw(self.results, **options))

    def summary(self) -> None:
        if self.results:
            seeds = len(self.study.parameters.seeds)
            spread = f", as mean ± standard deviation over {seeds} seeds" * (seeds > 1)
            caveat = " With one seed, they cover the choice of test images only." * (seeds == 1)
            _table(
                self.results.summary(),
                f"Area under the accuracy curve (%){spread}. The multi-domain model's leads are in "
                f"points, with paired 95% intervals.{caveat}",
            )

    def finish(self) -> None:
        """Fail the notebook if a training failed, now that the rest is on the page."""
        if self.results:
            self.results.raise_failures()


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


def _say(headline: str, notes: Sequence[str] = ()) -> None:
    items = "".join(f"<li>{html.escape(note)}</li>" for note in notes)
    _show(
        f"<p><strong>{html.escape(headline)}</strong></p><ul>{items}</ul>"
        if notes
        else f"<p>{html.escape(headline)}</p>",
        "\n- ".join([headline, *notes]),
    )


def _table(table: pd.DataFrame, caption: str) -> None:
    if not table.empty:
        options: dict[str, Any] = {"index": False, "na_rep": "", "float_format": "{:.3g}".format}
        _show(
            f"<p><em>{html.escape(caption)}</em></p>{table.to_html(border=0, **options)}",
            f"{caption}\n{table.to_string(**options)}",
        )


def _show(markup: str, text: str) -> None:
    # The classes keep MathJax away from a label with $ in it.
    markup = f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
    display({"text/html": markup, "text/plain": text}, raw=True)
