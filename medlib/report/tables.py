"""The table of trainings, and tables as files."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from medlib import metrics
from medlib.data.manifest import LABEL_SEPARATOR
from medlib.spec import Run
from medlib.store import Record

FORMAT_VERSION = 2


def run_table(
    runs: Mapping[str, Run],
    records: Mapping[str, Record],
    trained: Collection[str] = (),
    failures: Mapping[str, object] | None = None,
) -> pd.DataFrame:
    """A row for each distinct training. A failed one has an `error` and no outcome."""

    def outcome(key: str) -> dict:
        if (record := records.get(key)) is None:
            return {"seconds": None}
        return {
            "seconds": round(record.seconds, 2),
            "processor_seconds": record.processor_seconds and round(record.processor_seconds, 2),
            "kept_epoch": record.kept_epoch,
            "validation_score": record.validation_score,
            **record.provenance,
        }

    return pd.DataFrame(
        {
            "key": key,
            "trained": key in trained,
            "description": run.description,
            "train_images": len(run.selection.train),
            "validation_images": len(run.selection.validation),
            "test_images": len(run.selection.test),
            "backbone": " + ".join(backbone.name for backbone in run.model.backbones) or "none",
            "seed": run.seed,
            "learning_rate": run.recipe.learning_rate,
            "epochs": run.recipe.epochs,
            "error": str((failures or {}).get(key, "")),
            **outcome(key),
        }
        for key, run in runs.items()
    )


def write_csv(table: pd.DataFrame, path: Path | TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    formula = r"^(?![+-]?[\d.]*$)([=+\-@\t\r])"
    headers = [re.sub(formula, r"'\1", str(name)) for name in table.columns]
    text = table.set_axis(range(len(headers)), axis=1)
    text = text.astype(dict.fromkeys(text.select_dtypes("category"), str))
    text.replace(formula, r"'\1", regex=True).to_csv(path, index=False, header=headers)


def text_columns(table: pd.DataFrame) -> list[str]:
    return [name for name, column in table.items() if not is_numeric_dtype(column.infer_objects())]


def read_csv(path: Path, text: list[str]) -> pd.DataFrame:
    """Undoes `write_csv`. A label such as 007 or NA stays text."""
    table = pd.read_csv(path, dtype=dict.fromkeys(text, str), keep_default_na=False, na_values=[""])
    table[text] = table[text].fillna("").replace(r"^'(?=[=+\-@\t\r])", "", regex=True)
    return table


def write_latex(table: pd.DataFrame, path: Path) -> None:
    latex = table.to_latex(index=False, escape=True, na_rep="")
    # A row that starts with [ or * would be read as an option of the line break before it.
    latex = latex.replace("\n[", "\n{}[").replace("\n*", "\n{}*")
    path.write_text(latex.replace("±", r"$\pm$").replace("−", "$-$"), encoding="utf-8")


def prediction_table(
    rows: pd.DataFrame,
    classes: Sequence[str],
    logits: np.ndarray,
    calls: np.ndarray,
    multi_label: bool,
) -> pd.DataFrame:
    """`rows`, then the `label` of `calls` (images, classes), and each class's probability."""
    labels = [LABEL_SEPARATOR.join(np.array(classes)[row]) for row in calls]
    table = rows.reset_index(drop=True).assign(label=labels)
    headers = [f"{name} (class)" if name in table else name for name in classes]
    return table.join(pd.DataFrame(metrics.probabilities(logits, multi_label), columns=headers))


def wide(table: pd.DataFrame, rows: list[str], columns: str) -> pd.DataFrame:
    """Its `text`, spread over `columns`. Rows and columns stay in order of first appearance."""
    spread = table.pivot_table("text", rows, columns, aggfunc="first", sort=False)
    spread = spread.reindex(table.set_index(rows).index.unique())[table[columns].unique()]
    return spread.rename_axis(columns=None).reset_index(allow_duplicates=True)
