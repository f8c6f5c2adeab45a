"""Each conclusion of the two papers, as a range that a measured difference has to lie in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import pandas as pd

from medlib.book.replay import declarations
from medlib.grid.plan import POOLED, SPECIALIZED, UPSAMPLED
from medlib.grid.results import GridResults
from medlib.grid.scores import ALL_CELLS
from medlib.report.intervals import Draws, Estimate
from medlib.report.results import Results, Table, rows_where, with_interval
from medlib.tasks.results import TaskResults

SUPPORTED, REFUTED, UNDECIDED = "supported", "not supported", "undecided at this scale"
MARGIN = 0.02
ABOVE, LEVEL, NOT_BELOW, NOT_ABOVE = (0, inf), (-MARGIN, MARGIN), (-MARGIN, inf), (-inf, MARGIN)
RULES = {
    ABOVE: "above 0",
    LEVEL: f"within ±{100 * MARGIN:g}",
    NOT_BELOW: f"above −{100 * MARGIN:g}",
    NOT_ABOVE: f"below {100 * MARGIN:g}",
}
MULTI_DOMAIN, MED_VTAB = "Multi-domain learning", "Med-VTAB"


@dataclass(frozen=True)
class Claim:
    """`measure` gives the mean of `quantity` and its 95% interval, from a recording's results."""

    statement: str
    evidence: str
    recording: str
    quantity: str
    measure: Callable[[Any], Estimate]
    holds: tuple[float, float]

    def judge(self, results: Results) -> tuple[str, str]:
        """Our evidence, and the verdict."""
        mean, low, high = self.measure(results)
        text = f"{self.quantity}: {with_interval(mean, low, high)}, needed {RULES[self.holds]}"
        if results.seeds < 2:
            return f"{text}, but one seed cannot speak for a method", UNDECIDED
        return text, verdict(low, high, self.holds)


def verdict(low: float, high: float, holds: tuple[float, float]) -> str:
    if holds[0] < low and high < holds[1]:
        return SUPPORTED
    return REFUTED if high <= holds[0] or low >= holds[1] else UNDECIDED


def of_study(results: Results, recording: str) -> Table:
    """A recording's claims, as a table for its own page."""
    claims = [c for paper in CLAIMS.values() for c in paper if c.recording == recording]
    rows = [(claim.statement, *claim.judge(results)) for claim in claims]
    frame = pd.DataFrame(rows, columns=["the paper says", "measured here, in points", "verdict"])
    return Table(frame, "Brackets hold 95% intervals. The book's front page gives the rule.")


def _grid(
    table: str, less_chance: bool = False, **where: object
) -> Callable[[GridResults], Estimate]:
    """The first matching row, which is that of the first series and the least data."""

    def measure(results: GridResults) -> Estimate:
        rows = rows_where(getattr(results, table), view=ALL_CELLS, **where)
        return Estimate(*rows[["mean", "low", "high"]].iloc[0] - less_chance / results.class_count)

    return measure


def _lead(ahead: str, behind: str) -> Callable[[TaskResults], Estimate]:
    """The mean score of the rows that match one query, less that of another's."""

    def measure(results: TaskResults) -> Estimate:
        # A stand-in is the model that `make record` saves under its declared name.
        experts = {f"{name}/model" for name in declarations()["stand_ins"]}
        medical = [not experts.isdisjoint(names.split(" + ")) for names in results.means.backbone]
        first, second = (
            results.means.assign(medical=medical).query(q).index for q in (ahead, behind)
        )
        if first.empty or second.empty:
            raise LookupError(f"the recording has nothing for {ahead!r} or {behind!r}")
        sides = Draws.stack([results.resampled[rows].mean() for rows in (first, second)])
        return sides.lead(0, 1)

    return measure


def _methods(ahead: list[str], behind: list[str]) -> Callable[[TaskResults], Estimate]:
    return _lead(f"method in {ahead}", f"method in {behind}")


_over = partial(_grid, "auc_differences", model=SPECIALIZED)
_recall = partial(_grid, "auc", True, model=POOLED, ood_level=100, metric="ood_accuracy")
_PROMPTS = ["vpt-shallow", "vpt-deep", "gapt", "lspt"]
_GATED = "method == 'gmoe' and medical"
_ALL_IMAGES = "images == 'all' and"

CLAIMS = {
    MULTI_DOMAIN: [
        Claim(
            "Pooling beats specialists on a cell that is scarce.",
            "Figure 7: the two part above OOD level 75.",
            "medmnist_views",
            "Lead in held-out recall at level 85",
            _over(ood_level=85, metric="ood_accuracy"),
            ABOVE,
        ),
        Claim(
            "Pooling beats specialists when all data is scarce.",
            "Figure 8.",
            "medmnist_views",
            "Lead in ID accuracy with the least data",
            _grid("differences", model=SPECIALIZED, ood_level=0, metric="id_accuracy"),
            ABOVE,
        ),
        Claim(
            "Other domains teach a class that one domain lacks: digits.",
            "Figure 3: recall holds up at level 100.",
            "polymnist",
            "Held-out recall at level 100, less chance",
            _recall(series="uneven"),
            ABOVE,
        ),
        Claim(
            "Other domains teach a class that one domain lacks: views.",
            "Figure 7, against specialists, which score 0.",
            "medmnist_views",
            "Held-out recall at level 100, less chance",
            _recall(),
            ABOVE,
        ),
        Claim(
            "Other domains teach a class that one domain lacks: modalities.",
            "Figure 10, against specialists, which score 0.",
            "imageclef",
            "Held-out recall at level 100, less chance",
            _recall(),
            ABOVE,
        ),
        Claim(
            "Pooling matches or beats specialists in distribution.",
            "Figures 3 and 7.",
            "medmnist_views",
            "Lead in ID accuracy at level 0",
            _over(ood_level=0, metric="id_accuracy"),
            NOT_BELOW,
        ),
        Claim(
            "Pooling modalities improves organ recognition.",
            "Figure 10: by up to 10 points.",
            "imageclef",
            "Lead in ID accuracy at level 0",
            _over(ood_level=0, metric="id_accuracy"),
            ABOVE,
        ),
        Claim(
            "More images repair a specialist's ID accuracy.",
            "Figure 3a.",
            "polymnist",
            "Lead over upsampled specialists in ID accuracy",
            _over(model=UPSAMPLED, series="uneven", ood_level=0, metric="id_accuracy"),
            NOT_ABOVE,
        ),
        Claim(
            "More images do not repair its OOD accuracy.",
            "Figure 3b.",
            "polymnist",
            "Lead over upsampled specialists in held-out recall at level 85",
            _over(model=UPSAMPLED, series="uneven", ood_level=85, metric="ood_accuracy"),
            ABOVE,
        ),
        Claim(
            "The OOD level does not affect ID accuracy.",
            "Figures 3, 7 and 10: flat lines.",
            "medmnist_views",
            "Change from level 0 to 100 in the pooled model's recall of the domain's other classes",
            _grid("auc_changes", model=POOLED, ood_level=100, metric="id_same_domain"),
            LEVEL,
        ),
        Claim(
            "With even cells, the two still match in distribution.",
            "Figure 9.",
            "medmnist_resampling",
            "Lead in ID accuracy with even cells",
            _over(series="uniform", ood_level=0, metric="id_accuracy"),
            LEVEL,
        ),
        Claim(
            "Without shared information nothing transfers.",
            "Figure 6: recall falls to chance.",
            "polymnist_control",
            "Held-out recall at level 100, less chance",
            _recall(),
            NOT_ABOVE,
        ),
    ],
    MED_VTAB: [
        Claim(
            "Full fine-tuning beats adapters.",
            "Tables 1 to 3, in every column.",
            "medvtab_tables",
            "Lead in accuracy",
            _methods(["full"], ["adapter"]),
            ABOVE,
        ),
        Claim(
            "Adapters beat prompts.",
            "Tables 1 to 3, in every column.",
            "medvtab_tables",
            "Lead over the mean of four prompt methods",
            _methods(["adapter"], _PROMPTS),
            ABOVE,
        ),
        Claim(
            "Adapters beat a linear head.",
            "Tables 1 to 3, in every column.",
            "medvtab_tables",
            "Lead in accuracy",
            _methods(["adapter"], ["linear"]),
            ABOVE,
        ),
        Claim(
            "The GMoE-Adapter beats a single adapter.",
            "Table 4: by 0.1 to 1.1 points.",
            "gmoe",
            "Lead over the adapter on the general ViT",
            _lead(_GATED, "method == 'adapter' and not medical"),
            ABOVE,
        ),
        Claim(
            "Its gate beats a plain sum of the experts.",
            "Table 4: by 0.1 to 0.5 points.",
            "gmoe",
            "Lead over the MoE-Adapter",
            _lead(_GATED, "method == 'moe'"),
            ABOVE,
        ),
        Claim(
            "More prompts raise the score.",
            "Table 5: by 2 to 4 points.",
            "prompt_scaling",
            "Lead of 187 prompts over 1",
            _lead("prompt_length == 187", "prompt_length == 1"),
            ABOVE,
        ),
        Claim(
            "With prompts, medical and general pretraining do about equally well.",
            "Table 6: within 0.6 points.",
            "prompt_scaling",
            "Lead of the stand-in expert",
            _lead(
                "medical",
                "not medical and prompt_length in [5, 80]",
            ),
            LEVEL,
        ),
        Claim(
            "Prompt tuning holds up on unseen patients.",
            "Tables 7 and 8: within about a point.",
            "patient_shift",
            "80 unseen patients less 80 seen ones",
            _lead(
                f"{_ALL_IMAGES} seen_patients == 80 and unseen_patients == 80",
                f"{_ALL_IMAGES} seen_patients == 80 and unseen_patients == 0",
            ),
            NOT_BELOW,
        ),
        Claim(
            "Training on 140 patients is worse than on 80.",
            "Table 9: by 0.2 to 1.3 points.",
            "patient_shift",
            "Lead of 80, on the same 20 unseen patients",
            _lead(
                f"{_ALL_IMAGES} seen_patients == 80 and unseen_patients == 20",
                f"{_ALL_IMAGES} seen_patients == 140 and unseen_patients == 20",
            ),
            ABOVE,
        ),
    ],
}
