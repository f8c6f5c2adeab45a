"""One class for each notebook. Each takes that notebook's parameters as keywords."""

from medlib.studies.imageclef import ImageCLEF
from medlib.studies.medmnist import MedMNISTResampling, MedMNISTViews
from medlib.studies.polymnist import PolyMNIST, PolyMNISTControl
from medlib.studies.your_grid import YourGrid

__all__ = [
    "ImageCLEF",
    "MedMNISTResampling",
    "MedMNISTViews",
    "PolyMNIST",
    "PolyMNISTControl",
    "YourGrid",
]
