"""What the results of every study have."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medlib.errors import RunError, listing
from medlib.ledger import note_saved
from medlib.report.tables import write_csv, write_latex

CONSEQUENCE = "What needs them is blank, but a rate that diverged only loses to the other rates."
ONE_SEED = (
    "With one seed they describe these trained models, and cover the choice of test images only: "
    "another training could rank them otherwise."
)


@dataclass(frozen=True)
class Table:
    """A table for a reader, with its caption."""

    frame: pd.DataFrame
    caption: str

    def save(self, folder: Path, name: str) -> None:
        """Write `name.csv` and `name.tex`."""
        write_csv(self.frame, folder / f"{name}.csv")
        write_latex(self.frame, folder / f"{name}.tex")
        note_saved(folder, f"{name}.csv", f"{name}.tex")


@dataclass(frozen=True)
class Notes:
    """A sentence, and a list under it."""

    headline: str
    lines: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n- ".join([self.headline, *self.lines])

    def save(self, folder: Path, name: str) -> None:
        (folder / f"{name}.txt").write_text(f"{self}\n", encoding="utf-8")
        note_saved(folder, f"{name}.txt")


@dataclass(frozen=True)
class Results:
    """`title` names the data and the scale. `runs` and `scores` are the files of those names."""

    title: str
    runs: pd.DataFrame
    scores: pd.DataFrame

    @property
    def failures(self) -> pd.DataFrame:
        return self.runs.loc[self.runs.error != "", ["description", "learning_rate", "error"]]

    @property
    def seeds(self) -> int:
        raise NotImplementedError

    def raise_failures(self) -> None:
        if failures := [f"{row.description}: {row.error}" for row in self.failures.itertuples()]:
            lines = listing(failures, 10, "\n  ")
            raise RunError(
                f"{len(failures):,} of {len(self.runs):,} trainings failed. {CONSEQUENCE} "
                f"The others are stored; a rerun tries only these:\n  {lines}"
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


def rows_where(table: pd.DataFrame, /, **values: Any) -> pd.DataFrame:
    """The rows whose columns have these values. A list stands for any of its items."""
    for column, value in values.items():
        table = table[table[column].isin(value if isinstance(value, list) else [value])]
    return table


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
