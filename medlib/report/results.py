"""What the results of every study have."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from medlib.data.manifest import Facts
from medlib.errors import RunError, listing, plural
from medlib.ledger import note_saved
from medlib.report.tables import write_csv, write_latex

CONSEQUENCE = "What needs them is blank, but a rate that diverged only loses to the other rates."
ONE_SEED = (
    "With one seed they describe these trained models, and cover the choice of test images only: "
    "another training could rank them otherwise."
)
INTERVAL = re.compile(r"\((−?[\d.]+) to (−?[\d.]+)\)")
AS_TEXT: dict = {"index": False, "na_rep": "", "float_format": "{:.4g}".format}
LOOKS = {
    "plain": "<p><strong>{0}</strong></p><ul>{1}</ul>",
    "folded": "<details><summary>{0}</summary><ul>{1}</ul></details>",
    "boxed": '<div class="admonition note"><p class="admonition-title">{0}</p><ul>{1}</ul></div>',
    "caption": '<p class="caption">{0}</p>',
}


class Shown:
    """In a notebook and in a terminal, it looks like its `parts`."""

    def parts(self) -> Sequence[Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(str, self.parts()))

    def _repr_html_(self) -> str:
        return "".join(part._repr_html_() for part in self.parts())


@dataclass(frozen=True, repr=False)
class Table:
    """A table for a reader, with its caption."""

    frame: pd.DataFrame
    caption: str

    def save(self, folder: Path, name: str) -> None:
        """Write `name.csv` and `name.tex`."""
        write_csv(self.frame, folder / f"{name}.csv")
        write_latex(self.frame, folder / f"{name}.tex")
        note_saved(folder, f"{name}.csv", f"{name}.tex")

    def __repr__(self) -> str:
        return f"{self.caption}\n{self.frame.to_string(**AS_TEXT)}"

    def _repr_html_(self) -> str:
        markup = INTERVAL.sub(r"(\1&nbsp;to&nbsp;\2)", self.frame.to_html(border=0, **AS_TEXT))
        table = f'<div class="scrolls">{markup.replace(" ± ", "&nbsp;±&nbsp;")}</div>'
        return _as_html(f'<p class="caption">{html.escape(self.caption)}</p>{table}')


@dataclass(frozen=True, repr=False)
class Notes:
    """A sentence, and a list under it."""

    headline: str
    lines: Sequence[str] = ()
    look: Literal["plain", "folded", "boxed", "caption"] = "plain"

    def __repr__(self) -> str:
        return "\n- ".join([self.headline, *self.lines])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(line)}</li>" for line in self.lines)
        template = LOOKS[self.look] if self.lines or self.look == "caption" else "<p>{0}</p>"
        return _as_html(template.format(html.escape(self.headline), items))

    def save(self, folder: Path, name: str) -> None:
        (folder / f"{name}.txt").write_text(f"{self}\n", encoding="utf-8")
        note_saved(folder, f"{name}.txt")


@dataclass(frozen=True, repr=False)
class Results(Shown):
    """`title` names the data and the scale. `runs` and `scores` are the files of those names."""

    title: str
    runs: pd.DataFrame
    scores: pd.DataFrame
    # The tracebacks of failed trainings. They name the user's folders, so they are in no file.
    trace: str = field(default="", compare=False, kw_only=True)

    def parts(self) -> list[Notes | Table]:
        return [Notes(self.title), self.summary()]

    @property
    def failures(self) -> pd.DataFrame:
        return self.runs.loc[self.runs.error != "", ["description", "learning_rate", "error"]]

    @property
    def seeds(self) -> int:
        return self.scores.seed.nunique()

    def raise_failures(self) -> None:
        if failures := [f"{row.description}: {row.error}" for row in self.failures.itertuples()]:
            lines = listing(failures, 10, "\n  ")
            raise RunError(
                f"{len(failures):,} of {len(self.runs):,} trainings failed. {CONSEQUENCE} "
                f"The others are stored; a rerun tries only these:\n  {lines}{self.trace}"
            )

    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: t for name, t in vars(self).items() if isinstance(t, pd.DataFrame)}

    def facts(self) -> dict[str, Any]:
        """With `tables`, all that it takes to draw these results again."""
        kept = {item.name for item in fields(self) if item.compare} - set(self.tables())
        return {name: getattr(self, name) for name in sorted(kept)}

    def caveats(self) -> list[Table]:
        """What a reader must see before any result."""
        caption = f"These trainings failed. {CONSEQUENCE}"
        return [Table(self.failures.head(20), caption)]

    def summary(self) -> Table:
        raise NotImplementedError


def about_datasets(datasets: dict[str, Facts], folded: bool = False) -> list[Notes]:
    notes = []
    for name, facts in datasets.items():
        labels, domains = facts["labels"], len(facts["domains"])
        classes = f"{plural(len(labels), 'class')} ({listing(labels, 5, '; ')})"
        where = f" in {domains} domains" if domains > 1 else ""
        headline = f"{name}: {plural(facts['images'], 'image')} of {classes}{where}."
        notes.append(Notes(headline, facts["notes"], "folded" if folded else "plain"))
    return notes


def _as_html(markup: str) -> str:
    # The first two classes keep MathJax away from a label with $ in it.
    return f'<div class="tex2jax_ignore mathjax_ignore medlib">{markup}</div>'


def rows_where(table: pd.DataFrame, /, **values: Any) -> pd.DataFrame:
    """The rows whose columns have these values. A list stands for any of its items."""
    for column, value in values.items():
        table = table[table[column].isin(value if isinstance(value, list) else [value])]
    return table


def metric_name(metric: str) -> str:
    return metric.replace("_", " ").replace("auroc", "AUROC")


def with_spread(mean: float, sd: float) -> str:
    """In percent."""
    spread = "" if np.isnan(sd) else f" ± {100 * sd:.1f}"
    return "" if np.isnan(mean) else f"{100 * mean:.1f}{spread}"


def with_interval(mean: float, low: float, high: float) -> str:
    """In percent."""
    ends = f" ({100 * low:z.1f} to {100 * high:z.1f})" if high - low > 1e-5 else ""
    return "" if np.isnan(mean) else f"{100 * mean:z.1f}{ends}".replace("-", "−")


def seed_notes(seeds: int) -> tuple[str, str]:
    """How a caption goes on after naming a score, and after naming its intervals."""
    if seeds > 1:
        return f", as mean ± standard deviation over {seeds} seeds.", ""
    return ".", f" {ONE_SEED}"
