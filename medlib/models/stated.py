"""What a user says of a bare checkpoint, in a JSON file beside it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from medlib.errors import InputError


class Stated(BaseModel, extra="forbid"):
    num_heads: PositiveInt
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    global_pool: Literal["token", "avg"]
    fc_norm: bool | None = None


def stated_facts(path: Path) -> dict:
    try:
        stated = Stated.model_validate_json(path.read_bytes())
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise InputError(f"backbone: in {path.name}, {'; '.join(problems)}.") from None
    return stated.model_dump(mode="json", exclude_none=True)
