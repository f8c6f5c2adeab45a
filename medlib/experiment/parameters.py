"""Parameters as papermill delivers them, checked before anything is read or trained."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import pandas as pd
import platformdirs
import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import to_jsonable_python

from medlib.data.readers.volumes import VIEWS, WINDOWS
from medlib.errors import InputError, suggest
from medlib.experiment.slurm_options import SlurmOptions
from medlib.metrics import METRICS
from medlib.models.families import Timm, is_other_timm
from medlib.models.methods import BUILT, DEPTHS, METHODS, OWN, STOCK
from medlib.own_code import OwnCode
from medlib.recipe import Recipe
from medlib.store import Store

PAPER_RESNET = "resnet18.tv_in1k"
# Parameters by name, as they were given and before they are checked.
Values = dict[str, Any]


class Presets:
    """Values for each scale. Those under `every` are for all three, and `scaled` for two."""

    def __init__(self, **changes: Values) -> None:
        every = changes.get("every", {})
        scaled = every | changes.get("scaled", {})
        self.quick, self.laptop = (scaled | changes.get(name, {}) for name in ("quick", "laptop"))
        self.paper = every | changes.get("paper", {})

    def changed(self, **changes: Values) -> Presets:
        new = vars(Presets(**changes))
        return Presets(**{name: values | new[name] for name, values in vars(self).items()})


def as_list(value: Any) -> Any:
    """`-p seeds '[1, 2]'` arrives as text, and `-p seeds 1` as a number."""
    if isinstance(value, str):
        try:
            text = value if value.lstrip().startswith("[") else f"[{value}]"
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            raise ValueError("expected a list, written like [a, b]") from None
    return [value] if isinstance(value, int | float | Path) else value


def as_cells(value: Any) -> Any:
    if value == "all":
        return value
    cells = as_list(value)
    pairs = isinstance(cells, list | tuple) and all(
        isinstance(cell, list | tuple) and len(cell) == 2 for cell in cells
    )
    if not (pairs and cells):
        raise ValueError("expected 'all' or a list of pairs, written like [[label, domain]]")
    return [tuple(map(str, cell)) for cell in cells]


def _as_datasets(value: Any) -> list:
    """A path may hold a comma, so only brackets make text a list."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, str) and value.startswith("["))
    places = [_as_dataset(place) for place in (as_list(value) if is_list else [value])]
    if not places:
        raise ValueError("expected a path")
    return list({str(p) if isinstance(p, Path) else id(p): p for p in places}.values())


def _as_dataset(value: Any) -> Path | pd.DataFrame:
    return value if isinstance(value, pd.DataFrame) else _as_path(value)


def _as_code(value: Any) -> OwnCode:
    if not callable(value):
        raise ValueError("expected a function")
    return OwnCode.of(value)


def _not_a_module(code: OwnCode) -> OwnCode:
    if hasattr(code.function, "forward") and not isinstance(code.function, type):
        raise ValueError("expected a function from the number of classes to a module, not a module")
    return code


def _as_flag_or_code(value: Any) -> bool | OwnCode:
    return _as_code(value) if callable(value) else TypeAdapter(bool).validate_python(value)


def if_bracketed(value: Any) -> Any:
    """`-p` delivers a list or a mapping as text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        [value] = as_list(f"[{value}]")
    return value


def _method_options(given: dict[str, Values]) -> dict[str, Values]:
    checked: dict[str, Values] = {}
    for method, options in given.items():
        for name, value in options.items():
            if name not in (known := BUILT[method].options):
                hint = suggest(name, known) if known else "It has none."
                raise ValueError(f"the method {method} has no option {name!r}. {hint}")
            kind: Any = Annotated[Number, Field(ge=0, lt=1)]
            if isinstance(choices := known[name], tuple):
                kind = Annotated[str, one_of(*choices)]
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
Percent = Annotated[Number, Field(le=100), _WHOLE_IF_POSSIBLE]
Location = Annotated[Path, BeforeValidator(_as_path)]
Name = Annotated[str, BeforeValidator(str), Field(min_length=1)]
Metric = Annotated[str, one_of(*METRICS)]
MethodName = Annotated[str, one_of(*METHODS, STOCK, OWN, DEPTHS)]
Cap = Annotated[Count | None, BeforeValidator(lambda most: None if most == "all" else most)]
Dataset = Annotated[Any, PlainValidator(_as_dataset)]
Datasets = Annotated[list, PlainValidator(_as_datasets)]
Function = Annotated[OwnCode, PlainValidator(_as_code)]


def _as_slurm(value: Any) -> Any:
    """True means every default."""
    return {"true": {}, "false": None}.get(str(value).lower(), if_bracketed(value))


def _never_recorded(recorded: bool) -> bool:
    if recorded:
        raise ValueError("this study has no recording")
    return recorded


class Parameters(BaseModel):
    """What every study takes, as keywords. One that is None is left to its preset and recipe."""

    model_config = ConfigDict(
        coerce_numbers_to_str=True, arbitrary_types_allowed=True, defer_build=True
    )
    name: ClassVar[str]
    recipe: ClassVar[Recipe]
    presets: ClassVar[Presets]

    preset: Annotated[str, one_of("quick", "laptop", "paper")] = "quick"
    path_column: str | None = None
    domain_column: str | None = None
    patient_column: str | None = None
    out: Location
    store: Annotated[Store, PlainValidator(lambda place: Store(_as_path(place)))]
    methods: Several[MethodName]
    backbone: Name
    medical_backbone: Name = "biomedclip"
    side_backbone: Name = PAPER_RESNET
    method_options: Annotated[
        dict[MethodName, Values], BeforeValidator(if_bracketed), AfterValidator(_method_options)
    ] = {}
    network: Annotated[Function, AfterValidator(_not_a_module)] | None = None
    loss: Function | None = None
    augment: Annotated[bool | OwnCode | None, PlainValidator(_as_flag_or_code)] = None
    seeds: Ascending[Annotated[Whole, Field(ge=0, lt=2**32)]]
    epochs: Count
    image_size: Annotated[Whole, Field(ge=8, le=1024)]
    batch_size: Annotated[Whole, Field(ge=2)]
    learning_rates: Ascending[Annotated[Number, Field(gt=0)]] | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Annotated[str, one_of("mixed", "float32")] = "mixed"
    workers: Annotated[Whole, Field(ge=0, le=1024)] | None = None
    slurm: Annotated[SlurmOptions | None, BeforeValidator(_as_slurm)] = None
    leaks: Annotated[str, one_of("drop", "keep")] = "drop"
    window: Annotated[str, one_of(*WINDOWS)] | None = None
    views: Ascending[Annotated[str, one_of(*VIEWS)]] | None = None
    slices: Annotated[Count, Field(le=1000)] | None = None
    dry_run: bool = False
    recorded: Annotated[bool, AfterValidator(_never_recorded)] = False

    def __init__(self, **given: Any) -> None:
        """Raises one `InputError` that lists every problem."""
        known = type(self).model_fields
        given = {
            name: value for name, value in given.items() if value is not None or name not in known
        }
        problems = [
            f"{name}: there is no such parameter. {suggest(name, known)}"
            for name in given
            if name not in known
        ]
        try:
            super().__init__(**self.complete(given))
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

    @classmethod
    def complete(cls, given: Values) -> Values:
        return cls.defaults(given) | given

    @classmethod
    def defaults(cls, given: Values) -> Values:
        values = {
            "out": Path("results", cls.name),
            "store": platformdirs.user_cache_path("medlib"),
            "epochs": cls.recipe.epochs,
            "image_size": cls.recipe.preprocessing.image_size,
            "batch_size": cls.recipe.batch_size,
        } | vars(cls.presets).get(str(given.get("preset")), cls.presets.quick)
        if isinstance(backbone := given.get("backbone"), str | Path) and is_other_timm(
            str(backbone)
        ):
            values["methods"] = [m for m in values["methods"] if m in Timm.methods] or values[
                "methods"
            ]
        return values

    def as_json(self, hidden: Collection[str]) -> Values:
        """A function is given by its name, and a DataFrame by its type."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            if isinstance(value, OwnCode | Store | pd.DataFrame):
                return value.name if isinstance(value, OwnCode) else type(value).__name__
            return to_jsonable_python(value)

        return {k: plain(getattr(self, k)) for k in type(self).model_fields if k not in hidden}

    def __repr__(self) -> str:
        shown = self.as_json(["store"]).items()
        chosen = (f"{name}={value!r}" for name, value in shown if name in self.model_fields_set)
        return f"{type(self).__name__}({', '.join(chosen)})"


def _sentence(text: str) -> str:
    text = text.removeprefix("Value error, ")
    return text[0].upper() + text[1:] + ("" if text[-1] in ".?" else ".")
