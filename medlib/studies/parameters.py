"""Parameters as papermill delivers them, checked before anything is read or trained."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import platformdirs
import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from medlib.data.grid import MODELS
from medlib.data.volumes import VIEWS, WINDOWS
from medlib.errors import InputError, suggest
from medlib.metrics import METRICS
from medlib.models.methods import METHODS
from medlib.studies.slurm_options import SlurmOptions

PRESETS = ("quick", "laptop", "paper")
PAPER_RESNET = "resnet18.tv_in1k"


def as_list(value: Any) -> Any:
    """`-p seeds '[1, 2]'` arrives as text, and `-p seeds 1` as a number."""
    if isinstance(value, str):
        try:
            text = value if value.lstrip().startswith("[") else f"[{value}]"
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            raise ValueError("expected a list, written like [a, b]") from None
    return [value] if isinstance(value, int | float | Path) else value


def _as_cells(value: Any) -> Any:
    cells = as_list(value)
    pairs = isinstance(cells, list | tuple) and all(
        isinstance(cell, list | tuple) and len(cell) == 2 for cell in cells
    )
    if not (pairs and cells):
        raise ValueError("expected 'all' or a list of pairs, written like [[label, domain]]")
    return [tuple(map(str, cell)) for cell in cells]


def _as_paths(value: Any) -> Any:
    """A path may hold a comma, so only brackets make text a list."""
    return [value] if isinstance(value, str) and not value.startswith("[") else value


def _if_bracketed(value: Any) -> Any:
    """`-p` delivers a list or a mapping as text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        [value] = as_list(f"[{value}]")
    return value


def _method_options(given: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    checked: dict[str, dict[str, Any]] = {}
    for method, options in given.items():
        for name, value in options.items():
            if name not in (known := METHODS[method].options):
                hint = suggest(name, known) if known else "It has none."
                raise ValueError(f"the method {method} has no option {name!r}. {hint}")
            kind: Any = Annotated[Number, Field(ge=0, lt=1)]
            if isinstance(known[name], tuple):
                kind = Annotated[str, one_of(*known[name])]
            elif isinstance(known[name], int):
                kind = Annotated[Count, Field(le=2000)]
            try:
                checked.setdefault(method, {})[name] = TypeAdapter(kind).validate_python(value)
            except ValidationError as error:
                raise ValueError(f"for {name}: {_sentence(error.errors()[0]['msg'])}") from None
    return checked


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _as_path(value: Any) -> Path:
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or value == "":
        raise ValueError("expected a path")
    return Path(str(value)).expanduser().absolute()


def one_of(*valid: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in valid:
            raise ValueError(suggest(value, valid))
        return value

    return AfterValidator(check)


def _distinct(order: Callable[[Any], list] = list) -> AfterValidator:
    return AfterValidator(lambda values: order(dict.fromkeys(values)))


Item = TypeVar("Item")
Several = Annotated[list[Item], BeforeValidator(as_list), Field(min_length=1), _distinct()]
Ascending = Annotated[Several[Item], _distinct(sorted)]
Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
# Whole percentages stay whole in tables.
_WHOLE_IF_POSSIBLE = AfterValidator(lambda number: int(number) if number.is_integer() else number)
Location = Annotated[Path, BeforeValidator(_as_path)]
Name = Annotated[str, BeforeValidator(str), Field(min_length=1)]
Metric = Annotated[str, one_of(*METRICS)]


def _as_slurm(value: Any) -> Any:
    """True means every default."""
    return {"true": {}, "false": None}.get(str(value).lower(), _if_bracketed(value))


class Parameters(BaseModel):
    """What every study takes. Its preset and its recipe fill in those that have no default."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    preset: Annotated[str, one_of(*PRESETS)] = "quick"
    domain_column: str | None = None
    patient_column: str | None = None
    out: Location
    store: Location = Field(default_factory=lambda: platformdirs.user_cache_path("medlib"))
    seeds: Ascending[Annotated[Whole, Field(ge=0, lt=2**32)]]
    epochs: Count
    image_size: Annotated[Whole, Field(ge=8, le=1024)]
    batch_size: Annotated[Whole, Field(ge=2)]
    learning_rates: Ascending[Annotated[Number, Field(gt=0)]] | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Annotated[str, one_of("mixed", "float32")] = "mixed"
    workers: Annotated[Count, Field(le=1024)] | None = None
    slurm: Annotated[SlurmOptions | None, BeforeValidator(_as_slurm)] = None
    leaks: Annotated[str, one_of("drop", "keep")] = "drop"
    window: Annotated[str, one_of(*WINDOWS)] | None = None
    views: Ascending[Annotated[str, one_of(*VIEWS)]] | None = None
    slices: Annotated[Count, Field(le=1000)] | None = None
    dry_run: bool = False
    recorded: bool | str = Field(False, union_mode="left_to_right")

    @classmethod
    def check(cls, values: dict[str, Any]) -> Self:
        """Raises one `InputError` that lists every problem."""
        problems = [
            f"{name}: there is no such parameter. {suggest(name, cls.model_fields)}"
            for name in values
            if name not in cls.model_fields
        ]
        try:
            parameters = cls(**values)
        except ValidationError as error:
            problems += [
                f"{problem['loc'][0]}: {problem['input']!r} is not valid. "
                + _sentence(problem["msg"])
                # A value that could be of several types fails once for each. One message is enough.
                for problem in {
                    e["loc"][0]: e
                    for e in sorted(error.errors(), key=lambda e: "_type" not in e["type"])
                }.values()
            ]
        if problems:
            raise InputError("\n".join(problems))
        return parameters


class GridParameters(Parameters):
    """None leaves `sampling_percents` and `cells` to the preset, which sizes them to the data."""

    data: Location | None = None
    label_column: str | None = None
    backbone: Name = PAPER_RESNET
    models: Several[Annotated[str, one_of(*MODELS)]]
    ood_levels: Ascending[Annotated[Number, Field(ge=0, le=100), _WHOLE_IF_POSSIBLE]]
    sampling_percents: (
        Ascending[Annotated[Number, Field(gt=0, le=100), _WHOLE_IF_POSSIBLE]] | None
    ) = None
    only_domains: Several[str] | None = None
    cells: Annotated[
        Literal["all"] | list[tuple[str, str]] | None,
        BeforeValidator(lambda value: value if value == "all" else _as_cells(value)),
    ] = None


MethodName = Annotated[str, one_of(*METHODS)]


class VitChoice(BaseModel):
    backbone: Name
    medical_backbone: Name = "biomedclip"
    side_backbone: Name = PAPER_RESNET
    method_options: Annotated[
        dict[MethodName, dict[str, Any]],
        BeforeValidator(_if_bracketed),
        AfterValidator(_method_options),
    ] = {}

    def experts(self, method: str, backbone: str) -> list[str]:
        """The ViTs that a method needs."""
        return [backbone, self.medical_backbone][: 1 + (METHODS[method].second == "medical")]


class MethodChoice(BaseModel):
    methods: Several[MethodName]


class DatasetsParameters(Parameters):
    data: Annotated[Several[Location], BeforeValidator(_as_paths)] | None = None
    label_column: Annotated[str | list[str] | None, BeforeValidator(_if_bracketed)] = None
    max_train_images: Annotated[Whole, Field(ge=2)] | None = None
    max_validation_images: Count | None = None
    max_test_images: Count | None = None


class TaskParameters(VitChoice, DatasetsParameters):
    """None leaves `learning_rates` to each method, and `metric` and `flips` to each task."""

    metric: Annotated[Metric | dict[str, Metric] | None, BeforeValidator(_if_bracketed)] = None
    augment: bool = True
    flips: bool | None = None
    class_weights: bool = False
    search_rates: bool = True


class MethodParameters(MethodChoice, TaskParameters):
    pass


def _sentence(text: str) -> str:
    text = text.removeprefix("Value error, ")
    return text[0].upper() + text[1:] + ("" if text[-1] in ".?" else ".")
