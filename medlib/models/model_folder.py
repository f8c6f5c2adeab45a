"""What a saved model's folder says of itself, read without importing torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from medlib.errors import InputError, listing
from medlib.models.backbones import CONFIG, read_config
from medlib.recipe import Preprocessing

FORMAT_VERSION = 2


@contextmanager
def opening(folder: Path) -> Iterator[None]:
    """Whatever is wrong with its files becomes one message."""
    inside = sorted(str(config.parent) for config in folder.glob(f"*/{CONFIG}"))
    if inside and not (folder / CONFIG).exists():
        raise InputError(f"{folder} is not itself a model. Choose from {listing(inside)}.")
    try:
        yield
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} is not a model that this medlib can open ({error}).") from None


def preprocessing_of(folder: Path) -> Preprocessing:
    about = read_config(folder)["medlib"]
    if about["format_version"] > FORMAT_VERSION:
        raise InputError("it was saved by a newer medlib")
    views = about["preprocessing"].get("views")
    return Preprocessing(**about["preprocessing"] | {"views": views and tuple(views)})


def domain_header_of(folder: Path) -> str:
    return read_config(folder)["medlib"].get("handover", {}).get("domain_header", "")
