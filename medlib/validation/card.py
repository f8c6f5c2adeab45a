"""A saved model's card, in Markdown. It has counts and names of classes, and no path or ID."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files

import numpy as np
import pandas as pd

import medlib
from medlib.data.manifest import SPLITS, UNNAMED, Manifest
from medlib.errors import listing, plural
from medlib.models.methods import FILLED, OWN
from medlib.recipe import Cosine
from medlib.report.results import Table, metric_name, with_interval
from medlib.spec import Blend, Run
from medlib.store import Record
from medlib.validation import measures
from medlib.validation.scored import Scored

WORKS = tomllib.loads((files(__package__) / "citations.toml").read_text(encoding="utf-8"))
# A recall from fewer test images is too rough to act on.
FEW_IMAGES = 10
REFERENCE = "- {short}. {title}. <{link}>"
LOSSES = {False: "cross-entropy", True: "class-weighted cross-entropy"}
FITTED = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}
TRAINED = {
    "linear": "a linear head on frozen {}",
    "cnn-linear": "a linear head on frozen {}",
    "depths": "a linear head on features from several depths of frozen {}",
    FILLED: "a linear head on features from several depths of frozen {}",
    "full": "{} with all its weights tuned",
    "cnn": "{} with all its weights tuned",
    "stock": "{} with all its weights tuned",
    OWN: "a network of the authors' own",
}


@dataclass
class Card:
    """`runs` are the model's members. It was chosen among so many `candidates`.

    `folds` says in words how it was `cross_validated`.
    """

    manifest: Manifest
    runs: Sequence[Run]
    records: Sequence[Record]
    tested: Scored
    blend: Blend | None = None
    candidates: int = 1
    cross_validated: Scored | None = None
    folds: str = ""
    _cited: dict[str, None] = field(default_factory=dict)

    def text(self) -> str:
        # A dataset is named for its folder.
        tested, folds = replace(self.tested, title="On test"), self.cross_validated
        scores = [measures.overall(tested), measures.by_class(tested), measures.by_domain(tested)]
        scores += [measures.overall(folds and replace(folds, title="Out of fold"))]
        sections = {
            "Methods": _plain(" ".join([*self._data(), *self._training(), *self._scoring()])),
            "Data": _table(self._counts()),
            "Recipe": _table(self._recipes()),
            "Scores": "\n\n".join(map(_table, filter(None, scores))),
            "Limits": _bullets(self._limits()),
            "Versions": _bullets(self._versions()),
            "References": "\n".join(sorted(REFERENCE.format(**WORKS[k]) for k in self._cited)),
        }
        title = _plain(f"A classifier of {listing(self.tested.classes)}")
        return f"# {title}\n" + "".join(f"\n## {k}\n\n{text}\n" for k, text in sections.items())

    def _cite(self, *names: str) -> str:
        self._cited |= dict.fromkeys(names)
        return f" ({'; '.join(WORKS[name]['short'] for name in names)})" if names else ""

    def _rows(self, split: str) -> np.ndarray:
        return self.manifest.scored(rows_read(self.runs, split))

    @property
    def _kind(self) -> str:
        return "images" if self.manifest.volumes is None else "volumes"

    @property
    def _knows_patients(self) -> bool:
        patients = self.manifest.rows.patient
        return ((patients != "") & ~patients.str.startswith(f"{UNNAMED}volume")).any()

    @property
    def _filled_cells(self) -> list[str]:
        return [
            f"{self.manifest.classes[cell['label']]} in {self.manifest.domains[cell['domain']]}"
            for cell in self.records[0].filled_cells
        ]

    def _data(self) -> list[str]:
        train, validation, test = (f"{len(self._rows(split)):,}" for split in SPLITS)
        pixels, apart = self.runs[0].recipe.preprocessing, "No patient was known."
        if self._knows_patients:
            units = [set(self.manifest.units[self._rows(split)]) for split in SPLITS]
            shared = len((units[0] | units[1]) & units[2])
            apart = f"Test shared {plural(shared, 'patient or lesion')} with the other splits."
            apart = apart if shared else "No test patient or lesion was in another split."
        kind = self._kind
        return [
            f"The model was trained on {train} {kind}, chosen on {validation}, tested on {test}.",
            apart,
            f"Images were {FITTED[pixels.fit]} to squares of {pixels.image_size} px.",
        ]

    def _training(self) -> list[str]:
        members = "; ".join(map(self._member, self.runs))
        lines = [f"It blends the logits of: {members}." if self.runs[1:] else f"It is {members}."]
        lines.append(
            f"It was trained with medlib {medlib.__version__} on PyTorch{self._cite('pytorch')}, "
            f"using AdamW{self._cite('adamw')}."
        )
        if any(run.recipe.evened for run in self.runs):
            lines.append(
                "Classes were drawn by the square roots of their counts, with logit "
                f"adjustment{self._cite('adjustment')}."
            )
        if filled := self._filled_cells:
            unlabelled = self.runs[0].selection.unlabelled or ()
            lines.append(
                f"It also calls {listing(filled)}, of which it had no label, by discriminants "
                f"fitted to the other cells and {len(unlabelled):,} unlabelled images."
            )
        if not len(self._rows("validation")):
            return lines
        if self.candidates > 1:
            lines.append(f"Validation chose among {self.candidates} candidates.")
        return lines + (["Probabilities were calibrated on validation."] if self.blend else [])

    def _member(self, run: Run) -> str:
        def cited(backbone: str) -> str:
            works = (
                k for k, w in WORKS.items() for word in w.get("backbones", ()) if word in backbone
            )
            return backbone + self._cite(*dict.fromkeys(works))

        method = run.model.method
        backbones = " and ".join(cited(backbone.name) for backbone in run.model.backbones)
        source = self._cite(*(k for k, work in WORKS.items() if method in work.get("methods", ())))
        return TRAINED.get(method, f"{{}} adapted by {method}").format(backbones) + source

    def _scoring(self) -> list[str]:
        tested, lines = self.tested, []
        if threshold := tested.threshold:
            lines.append(
                f"It calls {threshold.label} at a probability over {threshold.probability:.4g}, "
                f"set on validation for a sensitivity of {100 * threshold.target_sensitivity:g}%."
            )
        name = metric_name(tested.metric)
        for how, scored in (
            ("Its test", tested),
            (f"Pooled over {self.folds}, the", self.cross_validated),
        ):
            if scored is not None:
                score = with_interval(*scored.estimate(tested.metric)) or "undefined"
                lines.append(f"{how} {name} (%) was {score}.")
        over = ("patients" if self._knows_patients else self._kind) + self._cite("bootstrap")
        return [*lines, f"Brackets hold 95% intervals, from a bootstrap over {over}."]

    def _counts(self) -> Table:
        frame, targets = pd.DataFrame({"class": self.tested.classes}), self.manifest.targets
        flags = targets == 1 if targets.ndim == 2 else targets[:, None] == frame.index.to_numpy()
        frame = frame.assign(**{split: flags[self._rows(split)].sum(axis=0) for split in SPLITS})
        return Table(frame, f"The {self._kind} that it read.")

    def _recipes(self) -> Table:
        def described(run: Run) -> dict:
            recipe, varied = run.recipe, run.recipe.augmentation
            changes = (
                ["own code"] if recipe.augment else ["shifts"] if recipe.shift_fraction else []
            )
            if varied:
                changes += [f"turns of {varied.degrees:g}°", f"zooms of {varied.zoom:.0%}"]
                flags = {"mirrors": varied.flip, "quarter turns": varied.quarter_turns}
                changes += [name for name, is_on in flags.items() if is_on]
            return {
                "method": " ".join([run.model.method, *(f"{k}={v}" for k, v in run.model.options)]),
                "images drawn": f"{run.image_passes:,}",
                "batch": recipe.batch_size,
                "learning rate": f"{recipe.learning_rate:g}",
                "schedule": "cosine" if isinstance(recipe.schedule, Cosine) else "steps",
                "weight decay": f"{recipe.weight_decay:g}",
                "loss": "own code" if recipe.loss else LOSSES[recipe.class_weights],
                "augmentation": ", ".join(changes) or "none",
                "seed": run.seed,
            }

        return Table(pd.DataFrame(map(described, self.runs)), "A row for each training in it.")

    def _limits(self) -> list[str]:
        tested = self.tested
        lines = ["It is for research, and is not a medical device.", *thin_classes(tested)]
        trivial, guess = measures.trivial_answer(tested, tested.metric)
        if trivial is None or not tested.estimate(tested.metric).low > trivial:
            lines.append(f"On test it is not clearly better than {guess}.")
        if filled := self._filled_cells:
            lines.append(
                f"No label taught it {listing(filled)}, so check those answers on labelled images. "
                "It needs each image's domain, and infers one that is not given."
            )
        mix = "equally common" if tested.assumes_even_classes else "as common as in training"
        lines.append(f"Its probabilities assume that classes are {mix}.")
        if not self.blend:
            lines.append("Its probabilities are not calibrated.")
        sites = sorted(set(self.manifest.rows.domain[self._rows("train")]) - {""})
        where = f", which came from {listing(sites)}" if sites else ""
        return [*lines, f"Its scores hold for images like those that it was trained on{where}."]

    def _versions(self) -> list[str]:
        names = "medlib", "torch", "timm", "hardware", "precision"
        found = {k: [r.provenance[k] for r in self.records if k in r.provenance] for k in names}
        return [f"{k}: {', '.join(dict.fromkeys(values))}" for k, values in found.items() if values]


def rows_read(runs: Sequence[Run], split: str) -> np.ndarray:
    return np.unique(np.concatenate([getattr(run.selection, split).indices() for run in runs]))


def thin_classes(scored: Scored) -> list[str]:
    pairs = list(zip(scored.classes, scored.truth.sum(axis=0), strict=True))
    absent = [name for name, count in pairs if not count]
    few = [f"{name} ({count})" for name, count in pairs if 0 < count < FEW_IMAGES]
    lines = [f"The score leaves out {listing(absent)}, with no test image."] if absent else []
    return lines + ([f"Too few test images to trust the recall of {listing(few)}."] if few else [])


def _plain(text: object) -> str:
    """A user's label stays text."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(str(text).split()))


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_plain(line)}" for line in lines)


def _table(table: Table) -> str:
    frame = table.frame.fillna("")
    rows = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
    lines = (f"| {' | '.join(map(_plain, row))} |" for row in rows)
    return "\n".join([_plain(table.caption), "", *lines])
