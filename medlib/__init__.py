"""Classifiers for medical images: `load` a dataset, `fit` a model, or run one of `studies`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from medlib.dataset import load
    from medlib.model import fit, load_model

__version__ = "0.3.0"
__all__ = ["fit", "load", "load_model"]


def __getattr__(name: str) -> object:
    """Imports late, since a model needs torch and a worker has no pydantic."""
    homes = {"load": "dataset", "fit": "model", "load_model": "model"}
    if name not in homes:
        raise AttributeError(f"module 'medlib' has no attribute {name!r}")
    return getattr(importlib.import_module(f"medlib.{homes[name]}"), name)
