"""The `slurm` parameter."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _minutes(time: Any) -> Any:
    """sbatch's forms. YAML has already turned an unquoted 4:00:00 into seconds, so ask for text."""
    if isinstance(time, int) and time >= 600 and time % 60 == 0:
        raise ValueError(f"{time} may be minutes, or a time that YAML read. Quote it: '4:00:00'")
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", str(time))):
        return time
    days, *parts = found.groups()
    units = (60, 1, 1 / 60) if days or parts[2] else (1, 1 / 60, 0)
    return math.ceil(
        1440 * int(days or 0) + sum(int(p or 0) * u for p, u in zip(parts, units, strict=True))
    )


class SlurmOptions(BaseModel):
    """Any other name is one of sbatch's options, such as `partition`, `gres` or `mem`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    jobs: Annotated[int, Field(ge=1, le=1000)] = 8
    time: Annotated[int, BeforeValidator(_minutes), Field(ge=1)] = 240
    setup: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []

    @model_validator(mode="after")
    def _single_lines(self) -> Self:
        for name, value in self.sbatch.items():
            if name in ("array", "job-name", "output", "error", "signal", "nodes", "ntasks"):
                raise ValueError(f"medlib sets {name} itself")
            if not re.fullmatch(r"[a-z-]+", name) or not re.fullmatch(r".+", str(value)):
                raise ValueError(f"{name} is not an sbatch option with a value on one line")
        return self

    @property
    def sbatch(self) -> dict[str, Any]:
        """A flag is given as true."""
        flags = {"true": True, "false": False}
        given = {k: flags.get(str(v).lower(), v) for k, v in (self.model_extra or {}).items()}
        return {k.replace("_", "-").lstrip("-"): v for k, v in given.items() if v is not False}
