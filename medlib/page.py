"""A study inside a notebook: its parameters from the notebook, its results onto the page."""

import html
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from IPython.display import display

from medlib.errors import plural
from medlib.report.pairs import leaked_pairs
from medlib.report.results import Results, Table
from medlib.report.style import Plot
from medlib.studies.study import Study

Exhibit = Plot | Table | str | None


class Page:
    """In a dry run it shows the data and the plan, and skips every result."""

    def __init__(self, study: type[Study], namespace: dict[str, Any]) -> None:
        """`namespace` is the notebook's `globals()`."""
        self.study = study(**_parameters(namespace, study.parameter_type.model_fields))
        self.results: Results | None = None

    def dataset(self) -> None:
        for manifest in self.study.manifests:
            images, domains = plural(len(manifest.rows), "image"), len(manifest.domains)
            where = f" in {domains} domains" * (domains > 1)
            classes = plural(
                len(manifest.classes if manifest.multi_label else manifest.labels), "class"
            )
            _say(f"{manifest.name}: {images} of {classes}{where}.", manifest.notes)
        for number, audit in enumerate(self.study.audits, 1):
            self.show(f"twins_{number}", leaked_pairs(audit))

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
        for caveat in results.caveats():
            _table(caveat)

    def show(self, name: str, exhibit: Exhibit) -> None:
        """Show a figure, a table or a sentence. Figures and tables are saved in `out` as `name`."""
        if not self.study.parameters.dry_run:
            # An earlier run may have left an exhibit that this one does not have.
            for suffix in "png", "pdf", "csv", "tex":
                (self.study.out / f"{name}.{suffix}").unlink(missing_ok=True)
            if isinstance(exhibit, Plot | Table):
                exhibit.save(self.study.out, name)
        if isinstance(exhibit, Plot):
            display(exhibit)
            _show(f"<p><em>{html.escape(exhibit.caption)}</em></p>", exhibit.caption)
        elif isinstance(exhibit, Table):
            _table(exhibit)
        elif exhibit:
            _say(exhibit)

    def result(self, name: str, make: Callable[..., Exhibit], **options: Any) -> None:
        """Show `make(results, **options)`, if there are results."""
        if self.results:
            self.show(name, make(self.results, **options))

    def summary(self) -> None:
        if self.results:
            _table(self.results.summary())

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


def _table(table: Table) -> None:
    if not table.frame.empty:
        options: dict[str, Any] = {"index": False, "na_rep": "", "float_format": "{:.4g}".format}
        markup = table.frame.to_html(border=0, **options)
        _show(
            f"<p><em>{html.escape(table.caption)}</em></p>{markup}",
            f"{table.caption}\n{table.frame.to_string(**options)}",
        )


def _show(markup: str, text: str) -> None:
    # The classes keep MathJax away from a label with $ in it.
    markup = f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
    display({"text/html": markup, "text/plain": text}, raw=True)
