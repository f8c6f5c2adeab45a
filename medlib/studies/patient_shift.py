"""Med-VTAB's study of patients that a model has and has not seen (Tables 7 to 9)."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd

from medlib.data.audit import Audit
from medlib.data.manifest import Manifest
from medlib.errors import InputError, listing
from medlib.experiment.parameters import Ascending, Count
from medlib.studies.medvtab import PromptStudy
from medlib.tasks.cohort import Cohort
from medlib.tasks.plan import Entry, Task

PAPER_PATIENTS = 160
PAPER_SEEN, PAPER_UNSEEN = [60, 80, 100, 120, 140, 160], [20, 40, 60, 80, 100]
FEWEST_PATIENTS = 8


class PatientShift(PromptStudy):
    name = "patient_shift"
    takes_several_tasks = False
    presets = PromptStudy.presets.changed(
        every={"max_test_images": None},
        # Enough that even the control has an image of every patient.
        quick={"prompt_lengths": [5], "max_train_images": 480},
        laptop={"prompt_lengths": [5, 80], "max_train_images": 640},
    )

    # None means the paper's numbers, scaled down where there are under 160 patients.
    patients: Count | None = None
    seen_patients: Ascending[Count] | None = None
    unseen_patients: Ascending[Count] | None = None
    equal_images_control: bool = True

    def settle(self, manifest: Manifest) -> Manifest:
        """The study makes its own splits, and shares patients between them on purpose."""
        if manifest.volumes is not None:
            raise InputError(
                "patient_shift takes plain images, since it splits each patient's own."
            )
        unused = (manifest.rows.patient == "") | manifest.rows.duplicated("twin")
        note = (
            "Any given split is ignored. A seen patient's test images are never trained on. "
            f"Images left out as a copy of another or for want of a patient: {unused.sum():,}."
        )
        return replace(manifest, notes=(*manifest.notes, *Audit(manifest).findings(), note))

    def entries_of(self, task: Task) -> list[Entry]:
        cohort = self._cohort(task.manifest)
        seen, unseen = (
            given or sorted({round(count * cohort.size / PAPER_PATIENTS) for count in paper})
            for given, paper in [
                (self.seen_patients, PAPER_SEEN),
                (self.unseen_patients, PAPER_UNSEEN),
            ]
        )
        if seen[-1] > cohort.size or seen[0] + unseen[-1] > cohort.size:
            raise InputError(
                f"seen_patients and unseen_patients must fit in the study's {cohort.size} patients."
            )

        def kept(role: str, most: int | None, patients: int) -> int:
            """One share for all, so that more patients still means more images."""
            share = min(1, (most or np.inf) / max(len(cohort.seen(seen[-1], role)), 1))
            return round(share * len(cohort.seen(patients, role)))

        unseen_share = (self.max_test_images or np.inf) / len(cohort.unseen(unseen[-1]))
        entries, controls = [], ["all", "equal"][: 1 + self.equal_images_control]
        for images, patients in itertools.product(controls, seen):
            sized_as = patients if images == "all" else seen[0]
            train, validation, test = (
                cohort.seen(patients, role, kept(role, most, like))
                for role, most, like in (
                    ("train", self.max_train_images, sized_as),
                    ("validation", self.max_validation_images, sized_as),
                    ("test", self.max_test_images, patients),
                )
            )
            # A patient with no training image has not been seen.
            of_patient = task.manifest.rows.group
            test = test[of_patient[test].isin(of_patient[train])]
            # One training is scored on every group, so Table 8's columns share it.
            groups = {0: test} | {
                n: cohort.unseen(n, unseen_share) for n in unseen if patients + n <= cohort.size
            }
            if not len(test):
                raise InputError(f"{task.name} has too few images of a patient to test on some.")
            rows = task.selection(train, validation, np.unique(np.concatenate([*groups.values()])))
            by_seed = dict.fromkeys(self.seeds, rows)
            for variant, (count, scored) in itertools.product(self.variants, groups.items()):
                axes = {"images": images, "seen_patients": patients, "unseen_patients": count}
                variant = replace(variant, axes={**variant.axes, **axes})
                entries.append(self.entry(task, by_seed, variant, scored))
        return entries

    def split_table(self, manifest: Manifest) -> pd.DataFrame:
        """As when every patient is seen. A training tests on all images of the unseen ones."""
        roles = self._cohort(manifest).rows.role.reindex(manifest.rows.index)
        rows = manifest.rows.assign(split=roles.fillna("a copy, or of no patient in the study"))
        return super().split_table(manifest.with_rows(rows))

    def plan_notes(self) -> list[str]:
        short = {
            f"{images} images for {e.columns['seen_patients']} patients": None
            for e in self.entries
            for [run, *_] in e.runs.values()
            if (images := len(run.selection.train)) < int(str(e.columns["seen_patients"]))
        }
        note = f"Some trainings have too few images to see every patient: {listing(list(short))}."
        return super().plan_notes() + ([note] if short else [])

    def _cohort(self, manifest: Manifest) -> Cohort:
        groups = manifest.rows.drop_duplicates("twin").group
        known = groups[groups > 0].nunique()
        size = self.patients or min(known, PAPER_PATIENTS)
        if not FEWEST_PATIENTS <= size <= known:
            raise InputError(
                f"{manifest.name} names {known} patients, and this study needs "
                f"{max(size, FEWEST_PATIENTS)} or more. See patient_column and patients."
            )
        return Cohort.of(manifest, size)
