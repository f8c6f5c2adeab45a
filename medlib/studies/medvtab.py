"""Med-VTAB's comparisons of methods, experts and prompt lengths."""

from typing import Annotated

from pydantic import Field

from medlib.data.tasks import Entry, Task
from medlib.studies.adaptation import PAPER_BACKBONE, AdaptationStudy, task_presets
from medlib.studies.parameters import (
    Ascending,
    Count,
    MethodParameters,
    Name,
    Several,
    TaskParameters,
)

# With ViT-B and 19 tasks these give the paper's 1.01X, 1.02X, 1.05X, 1.10X, 1.17X and 1.39X.
PROMPT_LENGTHS = [1, 5, 20, 45, 80, 187]
# 200 steps, small enough for every method on two tasks within the hour.
LAPTOP = {"image_size": 64, "epochs": 4, "batch_size": 8}
# A study of one method keeps one rate, so that only its own axis varies.
LAPTOP_AT_ONE_RATE = LAPTOP | {"search_rates": False}
Lengths = Ascending[Annotated[Count, Field(le=2000)]]


class TablesParameters(MethodParameters):
    backbone: Several[Name]  # type: ignore[assignment]


class MedVTABTables(AdaptationStudy[TablesParameters]):
    """Tables 1 to 3."""

    name = "medvtab_tables"
    parameter_type = TablesParameters
    presets = task_presets(
        {"methods": ["full", "linear", "adapter", "vpt-shallow", "vpt-deep", "gapt", "lspt"]},
        laptop=LAPTOP,
        paper={"backbone": ["mae", PAPER_BACKBONE]},
    )

    def make_entries(self, task: Task) -> list[Entry]:
        chosen, rows = self.parameters, self.selections(task)
        return [
            self.entry(task, rows, method, chosen.experts(method, backbone))
            for backbone in chosen.backbone
            for method in chosen.methods
        ]


class GMoEParameters(MethodParameters):
    control_backbone: Name


class GMoE(AdaptationStudy[GMoEParameters]):
    """Table 4, and a control whose second expert is general too."""

    name = "gmoe"
    parameter_type = GMoEParameters
    presets = task_presets(
        {
            "methods": ["linear", "mlp3", "partial1", "sidetune", "bias", "adapter", "moe", "gmoe"],
            "control_backbone": "dinov2-small",
        },
        laptop=LAPTOP,
        paper={"control_backbone": "mae"},
    )

    def make_entries(self, task: Task) -> list[Entry]:
        chosen, rows = self.parameters, self.selections(task)
        lines = []
        for method in chosen.methods:
            lines.append((method, chosen.experts(method, chosen.backbone)))
            if method == "adapter":
                lines.append((method, [chosen.medical_backbone]))
            if method == "gmoe":
                lines.append((method, [chosen.backbone, chosen.control_backbone]))
        distinct = dict.fromkeys((method, tuple(backbones)) for method, backbones in lines)
        return [self.entry(task, rows, method, backbones) for method, backbones in distinct]


class ScalingParameters(TaskParameters):
    prompt_lengths: Lengths
    medical_prompt_lengths: Lengths | None = None


class PromptScaling(AdaptationStudy[ScalingParameters]):
    """Tables 5 and 6."""

    name = "prompt_scaling"
    parameter_type = ScalingParameters
    presets = task_presets({"prompt_lengths": PROMPT_LENGTHS}, laptop=LAPTOP_AT_ONE_RATE)

    def make_entries(self, task: Task) -> list[Entry]:
        chosen, rows = self.parameters, self.selections(task)
        lengths = chosen.prompt_lengths
        medical = chosen.medical_prompt_lengths or [n for n in lengths if n in (5, 80)] or lengths
        lines = [(chosen.backbone, length) for length in sorted({*lengths, *medical})]
        lines += [(chosen.medical_backbone, length) for length in medical]
        return [
            self.entry(task, rows, "vpt-deep", [backbone], prompt_length=length)
            for backbone, length in dict.fromkeys(lines)
        ]
